"""Chooses the `next_obs` of a fragment's last step, which is sent before the next step exists."""

import numpy as np

from asyncrl.actors.rollout_buffer import Index, RolloutBuffer
from asyncrl.data import Nest, Step, leaves, map_nest, take

_ADVICE = "Give agent.observe the same observation as the agent.act that follows it."


class FragmentEnd:
    """That `next_obs` is what `observe` got, since the next `act` may only be looking ahead.

    Within a fragment, a step's `next_obs` is the `obs` of the next observed `act`. A Loop may make
    that another, as by stepping without the agent. If it does, and observes every `act`, then its
    next `act` gives the last `next_obs` too.
    """

    def __init__(self, buffer: RolloutBuffer, slot: Index) -> None:
        self._buffer, self._slot = buffer, slot
        self.looks_ahead = False
        """Whether an `act` has been followed by another with no `observe`."""
        self.watching = True
        """Whether the agent must report its next `observe`. It always reports a fragment's last."""
        self._rewrites = False
        """Whether an observed `act` has had another `obs` than the `observe` before it."""
        self._observed: Nest = None
        self._sent: Nest = None
        self._rows: np.ndarray | None = None

    def observe(self, t: int, step: Step, rows: np.ndarray | None = None) -> None:
        """Step `t` is complete. For a vector env, `rows` marks the envs whose episodes go on."""
        if self._observed is not None:
            self._compare(self._buffer.obs_at(t, self._slot))
            self.watching, self._observed, self._sent = False, None, None
        goes_on = not step.done if rows is None else rows.any()
        if goes_on and (self.watching or t == self._buffer.rollout - 1):
            self.watching, self._rows = True, rows
            self._observed = self._keep(t, step)

    @property
    def needs_next_act(self) -> bool:
        return self._observed is not None and self._rewrites and not self.looks_ahead

    def close(self, step: Step | None) -> None:
        """The fragment is about to be sent. `step` is what `act` has been given, if it is why."""
        if step and self.needs_next_act:
            self._sent = self._keep(self._buffer.rollout - 1, step)

    def cut(self) -> None:
        """No step will follow the last observed one."""
        self._observed = self._sent = None

    def _keep(self, t: int, step: Step) -> Nest:
        self._buffer.set_next(t, self._slot, step, self._rows)
        return map_nest(np.copy, self._buffer.next_obs_at(t, self._slot))

    def _compare(self, acted: Nest) -> None:
        if self._sent is not None and self._differ(self._sent, acted):
            raise RuntimeError(
                "The observation of an agent.act that was never observed has been stored as the "
                f"next_obs of the step before. {_ADVICE}"
            )
        if self._differ(self._observed, acted):
            self._rewrites = True
            if self.looks_ahead:
                raise RuntimeError(
                    "This Loop leaves some acts unobserved, and has observed an act on another "
                    "observation than the last that agent.observe got. observe completes the "
                    f"latest act, so look ahead before the act that you play. {_ADVICE}"
                )

    def _differ(self, first: Nest, second: Nest) -> bool:
        if self._rows is not None:
            first, second = take(first, self._rows), take(second, self._rows)
        return not all(same for _, same in leaves(map_nest(_equal, first, second)))


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Comparing bytes is quicker for small arrays, and nearly always gives the answer."""
    return first.tobytes() == second.tobytes() or np.array_equal(first, second)

"""The policy and the learner, as one Loop sees them."""

from collections.abc import Hashable, Mapping
from typing import Protocol, runtime_checkable

from asyncrl.data import Nest, Step


@runtime_checkable
class Agent(Protocol):
    """Chooses actions and takes in what they led to. In evaluation it stores nothing.

    ```
    action = await agent.act(step)
    step = await loop.step(action)
    await agent.observe(action, step)
    ```
    """

    async def act(self, step: Step) -> Nest:
        """The action for `step.obs`, which the env's action space contains."""

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        """Complete the latest `act` with the step that it led to. Train on `step.reward`.

        `extras` reach the loss as `batch.extras`, and need the same keys and shapes at each step.
        An `act` that is not observed is not trained on.
        """


class Agents(Protocol):
    """The `agent` of a MultiAgentLoop. It plays all of the env's agents, each by its policy."""

    async def act(self, steps: Mapping[Hashable, Step]) -> dict[Hashable, Nest]:
        """An action for each agent whose step is not done."""

    async def observe(
        self,
        actions: Mapping[Hashable, Nest],
        steps: Mapping[Hashable, Step],
        extras: Mapping[Hashable, dict[str, Nest]] | None = None,
    ) -> None:
        """Each step completes its agent's latest `act`, which in a turn-based env is an older one.

        `actions` are those just taken, and `extras` are by agent, for the agents in `steps`.
        """

    def assign(self, agent: Hashable, policy: str) -> None:
        """From now on `agent` is played by `policy`, which is one of `policies_for(agent)`."""

    def policies_for(self, agent: Hashable) -> list[str]:
        """Those whose `agents` include it, and then those that the Learner has added so far."""

    def policy_of(self, agent: Hashable) -> str: ...

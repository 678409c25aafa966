"""The hooks into a run that users override."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HOOKS = "on_start", "on_batch", "on_evaluation", "on_end"

Metrics = dict[str, Any]


class _KeepsArguments(abc.ABCMeta):
    """Keeps the arguments of each instance, so that config.yaml can say how to make it again."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__call__(*args, **kwargs)
        made._built = args, kwargs, dict(vars(made))
        return made


class Callback(metaclass=_KeepsArguments):
    """Watches a run and steers it, in the learner's process, between batches.

    ```
    class Curriculum(asyncrl.Callback):
        def on_evaluation(self, metrics):
            if metrics["eval/return_mean"] > 100:
                self.set_env_attr("level", 2)
    ```

    Each hook gets the latest value of each metric, by its name in metrics.jsonl. Keys beside
    `callbacks.NAME._target_` are the arguments of `__init__`. Checkpoints hold its `state_dict` if
    it has one, and otherwise the attributes that have changed.
    """

    learner: Any
    """The run's `Learner`, or its `LearnerGroup`. These attributes are set after `__init__`."""
    run_dir: Path
    services: Mapping[str, Any]
    """The handles of the run's Remotes. A call blocks, and gives its result with no `await`."""

    _built: tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]
    _requests: Any

    def __init__(self) -> None:
        pass

    def on_start(self, metrics: Metrics) -> None:
        """Before any env is reset: in a new run, and again whenever it resumes or restarts."""

    def on_batch(self, metrics: Metrics) -> None:
        """After each batch, or each round of an off-policy algorithm, has been trained on."""

    def on_evaluation(self, metrics: Metrics) -> None:
        """After each periodic evaluation. If this is overridden, training waits for them."""

    def on_end(self, metrics: Metrics) -> None:
        """After the last checkpoint and evaluation, unless the run is interrupted or fails."""

    def stop(self) -> None:
        """End the run as finished, with no further batch. Returning False from a hook does too."""
        self._requests.stop()

    def save(self, name: str | None = None) -> Path:
        """Write `checkpoints/NAME.pt` once the hook returns, and keep it. None is `kept-STEP`."""
        return self._requests.save(name)

    def log(self, name: str, value: float) -> None:
        """Report a metric. Its mean goes to `callback/NAME`."""
        self._requests.log(name, value)

    def set_env_attr(self, name: str, value: object) -> None:
        """Set an attribute of every training env, and of any that is made later."""
        self._requests.change_envs(name, (value,), None)

    def call_env_method(self, name: str, /, *args: object, **kwargs: object) -> None:
        """Call a method of every training env. One that is made later gets every call, in order."""
        self._requests.change_envs(name, args, kwargs)

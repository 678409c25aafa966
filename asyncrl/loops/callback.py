"""The hooks into a run that users override."""

import abc
from pathlib import Path
from typing import Any

HOOKS = "on_start", "on_batch", "on_evaluation", "on_end"


class _KeepsArguments(abc.ABCMeta):
    """So that config.yaml can name an instance, by its class and its arguments."""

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
    """The run's `Learner`, or its `LearnerGroup`. Like `run_dir`, it is set after `__init__`."""
    run_dir: Path

    _built: tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]
    _requests: Any

    def __init__(self) -> None:
        pass

    def on_start(self, metrics: dict[str, Any]) -> None:
        """Before any env is reset: in a new run, and again whenever it resumes or restarts."""

    def on_batch(self, metrics: dict[str, Any]) -> None:
        """After each batch, or each round of an off-policy algorithm, has been trained on."""

    def on_evaluation(self, metrics: dict[str, Any]) -> None:
        """After each periodic evaluation. If this is overridden, training waits for them."""

    def on_end(self, metrics: dict[str, Any]) -> None:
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

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every training env, and of any that is made later."""
        self._requests.change_envs(name, (value,), None)

    def call_env_method(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Call a method of every training env. One that is made later gets every call, in order."""
        self._requests.change_envs(name, args, kwargs)

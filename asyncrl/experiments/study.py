"""Optuna's sampler and pruner. The study is kept in memory, and built again from the trials."""

import warnings

import optuna

from asyncrl import seeds
from asyncrl.experiments.space import Choices, Interval, Space

_RANDOM_TRIALS = 8
"""This many trials are drawn at random, before the sampler has results to learn from."""
_FINISHED_BEFORE_PRUNING = 3


class Study:
    """Higher scores are better. This uses only the calls that Optuna 2 and later share."""

    def __init__(self, space: Space, seed: int, earlier: int) -> None:
        """`earlier` is the number of trials so far, which the sampler must not draw again."""
        self._space = space
        self._trials: dict[str, optuna.Trial] = {}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seeds.derive(seed, "tune", earlier) % 2**32
        )
        pruner = optuna.pruners.MedianPruner(_FINISHED_BEFORE_PRUNING)
        self._study = optuna.create_study(sampler=sampler, pruner=pruner, direction="maximize")

    def ask(self, name: str) -> dict[str, object]:
        trial = self._trials[name] = self._study.ask()
        return {key: _suggest(trial, key, values) for key, values in self._space.items()}

    def add(self, name: str, settings: dict[str, object]) -> None:
        """Add a trial with given settings. If it has none, only the pruner learns from it."""
        if not settings:
            self._trials[name] = self._study.ask()
            return
        parameters = {
            key: x.values.index(settings[key]) if isinstance(x, Choices) else settings[key]
            for key, x in self._space.items()
        }
        with warnings.catch_warnings(action="ignore"):  # Optuna 2 calls this experimental.
            self._study.enqueue_trial(parameters)
        self.ask(name)

    def report(self, name: str, milestone: int, score: float) -> bool:
        """Report a score at a milestone, and return whether the trial should be pruned."""
        self._trials[name].report(score, milestone)
        return self._trials[name].should_prune()

    def tell(self, name: str, score: float | None, pruned: bool) -> None:
        """A trial with no score that was not pruned has failed."""
        states = optuna.trial.TrialState
        state = states.PRUNED if pruned else states.FAIL if score is None else states.COMPLETE
        self._study.tell(self._trials.pop(name), None if pruned else score, state)


def _suggest(trial: optuna.Trial, key: str, values: Interval | Choices) -> object:
    if isinstance(values, Choices):  # By position, as Optuna cannot hold a value like [64,64].
        positions = list(range(len(values.values)))
        return values.values[trial.suggest_categorical(key, positions)]  # type: ignore[index]
    if isinstance(values.low, int):
        return trial.suggest_int(key, values.low, int(values.high), log=values.log)
    return values.rounded(trial.suggest_float(key, values.low, values.high, log=values.log))

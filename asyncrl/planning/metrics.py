"""Refuses a `stop.metric` or a `checkpoint.metric` that the run could never have."""

from asyncrl.config.plan import Plan
from asyncrl.config.schema import RETURN, is_of_episodes
from asyncrl.errors import ConfigError, suggest

_PLAIN = [RETURN, "length_mean", "env_steps", "updates", "episodes", "seconds", "steps_per_second"]
_PLAIN += ["policy_lag", "updates_per_step"]
_GROUPS = "info", "eval", "learner", "loop", "callback", "source", RETURN


def check_metrics(plan: Plan) -> None:
    config = plan.config
    for key, name in config.deciding_metrics().items():
        group, _, rest = name.partition("/")
        if name not in _PLAIN and not (rest and group in _GROUPS):
            near = suggest(name, [*_PLAIN, *(f"info/{x}" for x in config.run.info_keys)])
            raise ConfigError(
                f"{key}={name} is not a metric. {near} Others start with "
                f"{', '.join(f'{x}/' for x in _GROUPS[:-1])}."
            )
        lacks = {
            "evaluations. Also set eval.every": group == "eval" and not config.eval.every,
            "a callback that logs it": group == "callback" and not config.callbacks,
            f"training episodes, and {plan.algorithm.__name__} plays none. Use an eval/ metric": (
                (plan.offline and is_of_episodes(name)) or (group == "loop" and not plan.has_loops)
            ),
        }
        for lack in (lack for lack, holds in lacks.items() if holds):
            raise ConfigError(f"{key}={name} needs {lack}.")
    if config.stop.score is None and (config.stop.metric, config.stop.mode) != (RETURN, "max"):
        plan.notes.append("stop.metric and stop.mode have no effect without stop.score.")
    if config.eval.env and not config.eval.every:
        plan.notes.append("With no eval.every, only `asyncrl eval` uses eval.env.")
    for name in config.evaluation_callbacks() if not config.eval.every else ():
        plan.notes.append(f"callbacks.{name} has on_evaluation, which needs eval.every.")

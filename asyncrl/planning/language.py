"""What a run with a language model needs of its settings, and what any other must not have."""

import inspect
from pathlib import Path

from asyncrl.config.schema import Config
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.learners import LanguageLearner, Learner
from asyncrl.learners.learner import has_bonus
from asyncrl.models.config import LANGUAGE_KEYS, ModelConfig
from asyncrl.runs.files import absolute


def check_language(algorithm: type[Learner], config: Config, source: EnvSource) -> None:
    """It also makes a model's folder absolute, so that the run can be used from anywhere."""
    name, language = algorithm.__name__.lower(), issubclass(algorithm, LanguageLearner)
    if source.text and not language:
        raise ConfigError(
            f"{source.name} has a Text action space, so it needs a language model, not {name}. "
            "Use algo=grpo model.pretrained=NAME."
        )
    if language and not source.text:
        raise ConfigError(
            f"{name} needs a single env with a Text action space, and {source.name} is not one. "
            "Use algo=ppo, or make one with asyncrl.prompt_env."
        )
    for key, default in vars(ModelConfig()).items():
        if (key in LANGUAGE_KEYS) != language and getattr(config.model, key) != default:
            kind = "not" if language else "only"
            raise ConfigError(f"model.{key} is {kind} for language models. Remove it.")
    judge = getattr(config.loop.cls, "score_group", None) if config.loop else None
    if judge and not language:
        raise ConfigError(f"A Loop's score_group is only for language models, not for {name}.")
    if judge and not inspect.iscoroutinefunction(judge):
        raise ConfigError("A Loop's score_group must be an `async def`.")
    if not language:
        return
    patience, limit = config.algo.tool_timeout, config.faults.timeout
    refusals = {
        "inference=local": config.inference == "local",
        "compile=true": config.compile is True,
        "repeatable=true": config.repeatable is True,
        "env.life_terminal": config.env.life_terminal,
        "reward_bonus": has_bonus(algorithm),
        "make_auxiliaries": algorithm.make_auxiliaries is not Learner.make_auxiliaries,
    }
    for setting in (setting for setting, given in refusals.items() if given):
        raise ConfigError(f"{setting} is not for language models. Remove it.")
    if patience and limit and patience >= limit:
        raise ConfigError(
            f"faults.timeout={limit:g} would replace the actor before algo.tool_timeout="
            f"{patience:g} ends one episode. Raise the first or lower the second."
        )
    if (pretrained := config.model.pretrained) and Path(pretrained).expanduser().is_dir():
        config.model.pretrained = str(absolute(pretrained))

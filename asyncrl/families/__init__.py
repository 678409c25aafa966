"""The families of algorithms. Each says how a run collects experience and feeds its Learner."""

from asyncrl.errors import ConfigError
from asyncrl.families.family import Family, OnPolicyFamily
from asyncrl.families.language import LanguageFamily
from asyncrl.families.off_policy import OffPolicyFamily
from asyncrl.families.offline import OfflineFamily
from asyncrl.learners import (
    LanguageLearner,
    Learner,
    OfflineLearner,
    OffPolicyLearner,
    OnPolicyLearner,
)
from asyncrl.naming import name_of

_OF_BASES: dict[type, type[Family]] = {
    OnPolicyLearner: OnPolicyFamily,
    OffPolicyLearner: OffPolicyFamily,
    OfflineLearner: OfflineFamily,
    LanguageLearner: LanguageFamily,
}


def family_of(algorithm: type[Learner]) -> Family:
    """The one that the algorithm or its nearest base names as `Family`, or that of our base."""
    for base in algorithm.__mro__:
        if found := vars(base).get("Family") or _OF_BASES.get(base):
            if not (isinstance(found, type) and issubclass(found, Family)):
                raise ConfigError(f"{base.__name__}.Family must be a subclass of asyncrl.Family.")
            return found()
    names = " or ".join(f"asyncrl.{base.__name__}" for base in _OF_BASES)
    raise ConfigError(
        f"algo._target_={name_of(algorithm)} must be a subclass of {names}, or have a Family that "
        "says where its batches come from."
    )

"""The base classes of algorithms that learn from a dataset, such as BC and IQL."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners.learner import Learner
from asyncrl.learners.td import TDLearner, split_updates
from asyncrl.models import ActorCritic, Model
from asyncrl.settings import setting

C = TypeVar("C", bound="OfflineLearner.Config", default="OfflineLearner.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class OfflineLearner(Learner[C, M]):
    """`loss` sees random transitions of a Minari dataset. The env is only for evaluation."""

    @dataclass
    class Config(Learner.Config):
        dataset: str | None = setting(None, "The id of a local Minari dataset, or its folder.")
        batch_size: int = setting(256, "Transitions per optimiser step.", ge=1)

    defaults: ClassVar = {"eval": {"every": 250_000}}

    def minibatches(self, model: M, batch: Batch) -> Iterator[Batch]:
        return split_updates(batch)


T = TypeVar("T", bound="OfflineTDLearner.Config", default="OfflineTDLearner.Config")


class OfflineTDLearner(TDLearner[T, M], OfflineLearner[T, M]):
    """The base of offline algorithms that learn values. It has a target network and `regress`."""

    @dataclass
    class Config(TDLearner.Config, OfflineLearner.Config):
        max_grad_norm: float | None = setting(None, "Gradients are clipped to it.", gt=0)

    defaults: ClassVar = OfflineLearner.defaults | {
        "model": {"hidden": [256, 256], "activation": "relu"}
    }

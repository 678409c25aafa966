"""What the shortcuts share."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from asyncrl.data import Batch
from asyncrl.learners import Learner
from asyncrl.shortcuts.network import Gradients

Metrics = dict[str, Any]


class QuickLearner(Learner):
    """For one module, whose loss is a policy's term plus a value's term.

    Each term writes the gradients of its own parameters, so with `helper` they run side by side.
    """

    mirrors: ClassVar[tuple[Any, ...]]
    """The classes whose code this one repeats, among them the model's."""
    digest: ClassVar[str]
    """Of that code, when the tests last found the two equal."""

    def __init__(self, *args: Any, helper: bool = False) -> None:
        super().__init__(*args)
        (self._model,) = self.modules.values()
        self._gradients = Gradients(self._model.parameters())
        self._helper = ThreadPoolExecutor(1) if helper else None

    @staticmethod
    def suits(model: Any, config: Any) -> bool:
        raise NotImplementedError

    def process_gradients(self, model: Any, gradients: list[Tensor]) -> None:
        flat, limit = self._gradients.flat, self.config.max_grad_norm
        norm = math.sqrt(np.vdot(flat, flat))
        if norm == math.inf:  # Finite gradients can have squares that are too large for float32.
            norm = float(np.linalg.norm(flat.astype(np.float64)))
        self.log("grad_norm", norm)
        if limit and limit < norm < math.inf:
            flat *= limit / norm

    def _inputs(self, obs: Any, batch: Batch) -> Tensor:
        """What the first layer reads, with the batch's leading axes."""
        rows = self._model.encoder.join(self._model.preprocess(obs))
        return rows.reshape(*batch.reward.shape, -1)

    def _arrays(self, batch: Batch) -> Batch:
        return Batch({key: x.numpy() for key, x in batch.items() if isinstance(x, Tensor)})

    def _policy_term(self, batch: Batch) -> tuple[float, Metrics]:
        raise NotImplementedError

    def _value_term(self, batch: Batch) -> tuple[float, Metrics]:
        raise NotImplementedError

    def _differentiate(self, minibatches: dict[str, Batch]) -> None:
        for _, _, batch in self._each(minibatches):
            arrays = self._arrays(batch)
            beside = self._helper and self._helper.submit(_quietly, self._policy_term, arrays)
            value_loss, metrics = _quietly(self._value_term, arrays)
            policy_loss, more = beside.result() if beside else _quietly(self._policy_term, arrays)
            for name, value in {**metrics, **more, "loss": value_loss + policy_loss}.items():
                self.log(name, value)
        self._gradients.attach()


def _quietly(term: Any, batch: Batch) -> tuple[float, Metrics]:
    """As in torch. The Learner reports a NaN itself, with advice."""
    with np.errstate(all="ignore"):
        return term(batch)

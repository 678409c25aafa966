"""The base class of algorithms for language models, such as GRPO, which train in micro-batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.compute.transfers import on_host
from asyncrl.data import Batch, take
from asyncrl.errors import ConfigError
from asyncrl.learners.adam import Adam
from asyncrl.learners.learner import Learner
from asyncrl.learners.metrics import Row
from asyncrl.models import LanguageModel
from asyncrl.settings import setting

C = TypeVar("C", bound="LanguageLearner.Config", default="LanguageLearner.Config")
M = TypeVar("M", bound=LanguageModel, default=LanguageModel)


class LanguageLearner(Learner[C, M]):
    """`prepare` sees `[group, episode]`. `loss` sees a few sequences at a time, as rows.

    Each episode has its `reward`, `version` and `extras`. It has `failed` if it timed out, if its
    env or its agent raised, or if it is `out_of_room`, and its reward is then only what it had so
    far. Along one more axis it has `tokens`, the sampler's `log_prob`, and `valid`, which is true
    for the model's own tokens. A loss that is `batch.mean(values)` weighs each of those alike,
    however the batch is divided.

    An episode that uses `agent.endpoint` may have several sequences. In `prepare` they follow one
    another, and `sequence` has each token's number. In `loss` each is a row, with all the fields of
    its episode. Multiply a loss by `weight`, which is 1 over the number of the episode's calls.
    """

    @dataclass
    class Config(Learner.Config):
        lr: float = setting(1e-4, "Learning rate. Without LoRA, try 1e-6.", ge=0)
        gamma: float = setting(1.0, "An episode's reward is the plain sum.", ge=1, le=1)
        batch_size: int = setting(32, "Episodes per batch.", ge=1, le=100_000)
        max_grad_norm: float | None = setting(1.0, "The gradient is clipped to it.", gt=0)
        group_size: int = setting(8, "Episodes from one reset seed.", ge=1)
        max_lag: int = setting(1, "Batches between a token and its training, at most.", ge=0)
        epochs: int = setting(1, "Optimiser steps on each batch.", ge=1, le=10_000)
        temperature: float = setting(1.0, "Of the sampler and of the learner alike.", gt=0)
        max_reply_tokens: int = setting(256, "A reply is cut off at this length.", ge=1)
        max_tokens: int = setting(
            2048, "A conversation is truncated at this length, or at the model's own.", ge=2
        )
        max_calls: int = setting(100, "Calls that an episode may make to `agent.endpoint`.", ge=1)
        micro_batch_tokens: int = setting(
            1024, "Tokens in one pass of the learner. Its memory follows this.", ge=1
        )
        cache_tokens: int = setting(
            8192, "The sampler's KV cache; twice `max_tokens` or more.", ge=1
        )
        tool_timeout: float | None = setting(
            120.0, "Seconds that a Loop may spend between two replies.", gt=0
        )

        def __post_init__(self) -> None:
            if self.batch_size % self.group_size:
                raise ConfigError(
                    f"algo.batch_size={self.batch_size} episodes must be whole groups of "
                    f"algo.group_size={self.group_size}. Change one of them."
                )

    Model = LanguageModel
    defaults = {  # noqa: RUF012
        "actors": {"loops": 64},
        "env": {"threads": True},
        "stop": {"window": 256},
    }

    def make_optimizer(self, model: M) -> Adam:
        return Adam((x for x in model.parameters() if x.requires_grad), self.config.lr, eps=1e-8)

    def shard_axis(self, batch: Batch) -> int:
        return 0

    def minibatches(self, model: M, batch: Batch) -> Iterator[Batch]:
        return (batch.rows() for _ in range(self.config.epochs))

    def get_weights(self) -> dict[str, dict[str, Tensor]]:
        """A whole model travels in the precision that the sampler holds it in."""
        weights = super().get_weights()
        for key, model in self.modules.items():
            if self._precision == "bf16" and not model.config.lora_rank:
                own = weights[key].items()
                weights[key] = {k: x.bfloat16() if x.is_floating_point() else x for k, x in own}
        return weights

    def _in_precision(self) -> contextlib.AbstractContextManager[object]:
        """A language model is made for bf16 throughout, and its weights may be held in it."""
        if self._precision != "bf16":
            return contextlib.nullcontext()
        # A weight that is cached under `no_grad` would get no gradient from its later uses.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def _attach(self, key: str, model: M) -> None:
        super()._attach(key, model)
        if names := list(self._auxiliaries[key].networks):
            raise ConfigError(
                f"{type(self).__name__} makes the auxiliary {names[0]}, but a language model's "
                "Learner does not train auxiliaries. Add its term to the loss, and its weights to "
                "make_optimizer."
            )

    def _train_step(self, minibatches: dict[str, Batch], fed: list[str], applies: bool) -> Row:
        for key, batch in minibatches.items():
            total, mean = on_host(batch.valid).sum(), torch.zeros((), device=self.device)
            for part in micro_batches(batch, self.config.micro_batch_tokens):
                with self._in_precision():
                    loss = self.joint_loss({key: part}) * (part.valid.sum() / total)
                loss.backward()
                mean += loss.detach()
            self.log("loss", mean)
            self.log("tokens", total)
        if applies:
            self._apply_gradients(fed)
        return self._metrics.take_row()


def micro_batches(batch: Batch, most_tokens: int) -> Iterator[Batch]:
    """Split a batch into runs of rows from one group, each with at most `most_tokens` tokens. Rows
    are cut after their last valid token, and a row that is too long goes alone."""
    if (on_host(batch.sequence) > 0).any():
        batch = _with_a_row_for_each_sequence(batch)
    valid, groups = on_host(batch.valid), on_host(batch.group)
    lengths = (valid * torch.arange(1, valid.shape[1] + 1)).amax(1).tolist()
    parts: list[list[int]] = []
    for row in (row for row, length in enumerate(lengths) if length):
        rows = [*parts[-1], row] if parts else []
        fits = rows and len(rows) * max(lengths[x] for x in rows) <= most_tokens
        if fits and groups[row] == groups[rows[0]]:
            parts[-1] = rows
        else:
            parts.append([row])
    for rows in parts:
        part, width = Batch(take(batch, rows)), max(lengths[x] for x in rows)
        yield Batch(part, **{key: part[key][:, :width] for key in _token_fields(part)})


def _with_a_row_for_each_sequence(batch: Batch) -> Batch:
    """A group's first sequences come together, then its second ones, so that rows share prompts."""
    numbers, groups = on_host(batch.sequence), on_host(batch.group).tolist()
    found = []
    for row, own in enumerate(numbers):
        lengths = own[own >= 0].bincount()
        spans = zip((lengths.cumsum(0) - lengths).tolist(), lengths.tolist(), strict=True)
        found += [(groups[row], number, row, *span) for number, span in enumerate(spans)]
    _, _, rows, starts, lengths = torch.tensor(sorted(found), device=batch.valid.device).T
    offsets = torch.arange(max(x[-1] for x in found), device=rows.device)
    places = (starts[:, None] + offsets).clamp_max(numbers.shape[1] - 1)
    along = _token_fields(batch)
    result = Batch(take({key: x for key, x in batch.items() if key not in along}, rows))
    result.update({key: batch[key][rows[:, None], places] for key in along})
    within = offsets < lengths[:, None]
    result.valid, result.turn = result.valid & within, result.turn.where(within, -1)
    result.sequence = within.long() - 1
    return result


def _token_fields(batch: Batch) -> list[str]:
    """The names of the fields that have a value for each token."""
    return [
        key for key, x in batch.items() if getattr(x, "shape", ())[1:2] == batch.valid.shape[1:]
    ]

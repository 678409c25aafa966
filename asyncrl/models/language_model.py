"""The model of algorithms for language models: a pretrained network of transformers, perhaps with a
LoRA adapter, and the log-probabilities of its tokens that a loss reads."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from gymnasium import Space
from gymnasium.spaces import Text
from torch import Tensor, nn

from asyncrl.compute.transfers import on_host
from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.extras import require
from asyncrl.models.adapter import adapt
from asyncrl.models.attention import avoid_cudnn_attention
from asyncrl.models.chat import Chat
from asyncrl.models.config import ModelConfig
from asyncrl.models.layer_kinds import check_layers, has_only_attention

_DIGEST = "pretrained_digest"
_LEAST_SHARED = 32
"""The fewest tokens that a separate pass over a shared prefix must save."""


class LanguageModel(nn.Module):
    """`network` is the model of transformers, and `tokenizer` is its tokenizer.

    Its `state_dict` has only what is trained, which with LoRA is the adapter.
    """

    state_size = 0

    def __init__(self, config: ModelConfig, temperature: float = 1.0, bf16: bool = False) -> None:
        """With `bf16`, the weights that are not trained are held in bf16."""
        super().__init__()
        self.config, self.temperature = config, temperature
        dtype = torch.bfloat16 if bf16 and config.lora_rank else torch.float32
        self.network, self.tokenizer = _load(config.pretrained, dtype)
        self.chat = Chat(self.tokenizer, self.network.generation_config, config.template_kwargs)
        self._digest = _digest(self.network)
        self._outside: dict[str, Any] = {}
        """Modules that torch is not to find, since they hold `network` or are not trained."""
        if config.lora_rank:
            self._outside["adapted"] = adapt(self.network, config)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, or the learner's log-probabilities would not be the sampler's."""
        return super().train(False)

    @staticmethod
    def needs(action_space: Space[object]) -> str | None:
        return None if isinstance(action_space, Text) else "a Text action space"

    @property
    def context(self) -> int | None:
        """The most tokens that the network was made for."""
        return getattr(self.network.config.get_text_config(), "max_position_embeddings", None)

    def log_probs(self, batch: Batch) -> Tensor:
        """The log-probability of each valid token at the temperature, and 0 for the others."""
        return self._log_probs(self.network, batch)

    @torch.no_grad()
    def pretrained_log_probs(self, batch: Batch) -> Tensor:
        """The `log_probs` of the model as it was before any training."""
        if adapted := self._outside.get("adapted"):
            with adapted.disable_adapter():
                return self._log_probs(self.network, batch)
        if "pretrained" not in self._outside:
            network, _ = _load(self.config.pretrained, torch.float32)
            self._outside["pretrained"] = network.to(batch.tokens.device)
        return self._log_probs(self._outside["pretrained"], batch)

    def generation_config(self, deterministic: bool = False) -> Any:
        """Settings for sampling. The model's own top-k or penalties would not match the loss."""
        sampling = {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        return require("transformers", "Sampling").GenerationConfig(
            **{} if deterministic else sampling,
            eos_token_id=self.chat.ends or None,
            pad_token_id=self.tokenizer.pad_token_id,
        )

    def save_pretrained(self, folder: Path) -> None:
        """Save one model that transformers can load, with the adapter merged in."""
        adapted = self._outside.get("adapted")
        network = copy.deepcopy(adapted).merge_and_unload() if adapted else self.network
        transformers = require("transformers", "Exporting")
        with _without_progress_bars(transformers.logging):
            network.save_pretrained(folder)
        self.generation_config().save_pretrained(folder)
        tokenizer = copy.copy(self.tokenizer)
        has_one = isinstance(tokenizer.chat_template, str)  # Or it has several, by name.
        if self.chat.template.exists and (has_one or self.config.template_kwargs):
            tokenizer.chat_template = self.chat.template.with_defaults()
        tokenizer.save_pretrained(folder)

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Tensor]:  # type: ignore[override]
        trained = {name: x for name, x in self.named_parameters() if x.requires_grad}
        kept = trained if keep_vars else {name: x.detach() for name, x in trained.items()}
        return kept | {_DIGEST: self._digest}

    def load_state_dict(  # type: ignore[override]
        self, weights: Mapping[str, Tensor], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        if differing := weights.keys() ^ self.state_dict().keys():
            raise RuntimeError(f"Only one of the two has {min(differing)}.")
        if self.config.lora_rank and not weights[_DIGEST].cpu().equal(self._digest):
            raise RuntimeError(
                f"The adapter was trained on other weights than {self.config.pretrained} has now. "
                "Set model.pretrained to a folder with the earlier ones."
            )
        super().load_state_dict(weights, strict=False)
        return [], []

    def _log_probs(self, network: Any, batch: Batch) -> Tensor:
        """Logits are made only for the places where some row has a valid token."""
        if "sequence" in batch and (on_host(batch.sequence) > 0).any():
            raise ValueError(
                "A row of this batch has several sequences of an agent's episode. Ask for "
                "log-probabilities in the Learner's loss, where each sequence is a row."
            )
        tokens, cache = batch.tokens, None
        places = on_host(batch.valid).any(0).nonzero()[:, 0]
        if not len(places):
            return torch.zeros_like(tokens, dtype=torch.float32)
        # What all rows start with, such as a group's prompt, is read once. Recurrent states are
        # changed in place, so no gradient could pass through a cache of them.
        alike = on_host(tokens)[:, : places[0] - 1]
        shared = int((alike == alike[0]).all(0).cumprod(0).sum())
        if has_only_attention(network.config) and shared * (len(tokens) - 1) >= _LEAST_SHARED:
            cache = network(tokens[:1, :shared], use_cache=True, logits_to_keep=1).cache
            cache.batch_repeat_interleave(len(tokens))
        start, end, places = shared if cache else 0, int(places[-1]), places.to(tokens.device)
        # Padding comes last, so it reaches no valid token by attention or by a recurrence.
        logits = network(
            tokens[:, start:end],
            attention_mask=torch.ones_like(tokens[:, :end]),
            cache=cache,
            use_cache=bool(cache),
            logits_to_keep=places - 1 - start,
        ).logits
        valid = batch.valid[:, places]
        own = logits[valid].float() / self.temperature
        found = -nn.functional.cross_entropy(own, tokens[:, places][valid], reduction="none")
        return found.new_zeros(tokens.shape).masked_scatter(batch.valid, found)


def _load(name: str | None, dtype: torch.dtype) -> tuple[Any, Any]:
    if not name:
        raise ConfigError(
            "Name a language model or its folder, as in "
            "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    transformers, folder = require("transformers", "model.pretrained"), Path(name)
    if (folder / "summary.json").exists():
        raise ConfigError(
            f"model.pretrained={name} is a run. Use init_from, or the folder of `asyncrl export`."
        )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        with _without_progress_bars(transformers.logging):
            network = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        found = "That folder has none" if folder.is_dir() else "There is no such folder. The Hub"
        raise ConfigError(
            f"model.pretrained={name} must be a causal language model on the Hugging Face Hub, or "
            f"its folder. {found}: {' '.join(str(error).split())[:400]}"
        ) from None
    check_layers(name, network.config)
    avoid_cudnn_attention(network)
    return network, tokenizer


@contextlib.contextmanager
def _without_progress_bars(logging: ModuleType) -> Iterator[None]:
    """Each part loads the model, and their bars would garble the display. Downloads keep theirs."""
    earlier = logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


def _digest(network: nn.Module) -> Tensor:
    """A hash of a sample of each weight, which is the same in float32 and in bf16."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // 256 + 1].bfloat16().contiguous()
        digest.update(sample.view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)

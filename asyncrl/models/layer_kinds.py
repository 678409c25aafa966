"""Reads from a language model's config how its layers remember earlier tokens."""

from typing import Any

from asyncrl.errors import ConfigError

_ATTENTION = {"full_attention", "sliding_attention"}
"""The continuous batching of transformers takes only these."""
_UNSERVED_MODELS = {"recurrent_gemma", "rwkv", "xlstm"}
"""They do not return their recurrent states in a cache of the usual form."""


def has_only_attention(config: Any) -> bool:
    """Whether every layer attends to all earlier tokens, or to a sliding window of them."""
    return set(getattr(config.get_text_config(), "layer_types", None) or ()) <= _ATTENTION


def check_layers(name: str, config: Any) -> None:
    """Refuse a model that no batcher can sample from."""
    if config.model_type in _UNSERVED_MODELS:
        raise ConfigError(
            f"model.pretrained={name} is a {config.model_type} model, which keeps its recurrent "
            "states outside the usual cache of transformers. Choose another model."
        )

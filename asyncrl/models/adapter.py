"""Adds a LoRA adapter to the layers of a language model that can have one."""

from collections import Counter
from typing import Any

from torch import nn

from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require
from asyncrl.models.config import ModelConfig
from asyncrl.models.layer_kinds import has_only_attention

_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
"""peft refuses to adapt the `out_proj` of these models."""


def adapt(network: nn.Module, config: ModelConfig) -> nn.Module:
    """Add a LoRA adapter. This changes `network` in place, and freezes the weights that it had."""
    peft = require("peft", "model.lora_rank")
    unfit = {} if has_only_attention(network.config) else _unfit_layers(network)
    lora = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=config.lora_targets or "all-linear",
        exclude_modules=list(unfit) or None,
    )
    # peft refuses the names only if none of them matches.
    layers = [f".{name}" for name, _ in network.named_modules()]
    for name in config.lora_targets or ():
        if not any(layer.endswith(f".{name}") for layer in layers):
            known = {layer.rpartition(".")[2] for layer in layers}
            raise ConfigError(
                f"model.lora_targets does not fit the model, which has no layer {name}. "
                + suggest(name, [x for x in known if x.isidentifier()])
            )
        for layer, reason in unfit.items():
            if f".{layer}".endswith(f".{name}"):
                raise ConfigError(
                    f"model.lora_targets has {name}, but {layer} cannot have an adapter: {reason}. "
                    "Remove it, or train every weight with model.lora_rank=0."
                )
    try:
        return peft.get_peft_model(network, lora)
    except ValueError as error:
        raise ConfigError(f"model.lora_targets does not fit the model: {error}") from None


def _unfit_layers(network: Any) -> dict[str, str]:
    """The names of the linear layers that must have no adapter, each with the reason."""
    linear = {name: x for name, x in network.named_modules() if isinstance(x, nn.Linear)}
    uses = Counter(id(layer.weight) for layer in linear.values())
    unfit = {}
    for name, layer in linear.items():
        if name.endswith(".dt_proj"):
            unfit[name] = "the model reads its weight directly, so an adapter would have no effect"
        elif name.endswith(".out_proj") and network.config.model_type in _MAMBAS:
            unfit[name] = "peft does not adapt it in a Mamba model"
        elif uses[id(layer.weight)] > 1:
            unfit[name] = "it shares its weight with another layer, so an export would be wrong"
        elif type(layer) is not nn.Linear:
            unfit[name] = f"it is a {type(layer).__name__}, which is not a plain linear layer"
    return unfit

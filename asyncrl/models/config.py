"""The `model` settings."""

from dataclasses import dataclass
from typing import Any, Literal

from asyncrl.errors import ConfigError
from asyncrl.settings import Importable, setting

LANGUAGE_KEYS = "pretrained", "lora_rank", "lora_alpha", "lora_targets", "template_kwargs"


@dataclass
class ModelConfig:
    hidden: list[int] = setting([64, 64], "Widths of the fully connected layers.", ge=1, le=65_536)
    activation: Literal["tanh", "relu"] = setting("tanh", "What follows each of those layers.")
    cnn: Literal["nature", "impala"] = setting("nature", "What reads images, before those layers.")
    encoder: Importable | None = setting(None, "Your own network, in place of all of the above.")
    shared: bool | None = setting(
        None, "Whether the policy and the value share one encoder; null shares for images."
    )
    recurrent: bool = setting(False, "Put a GRU after the encoder.")
    normalize_obs: bool = setting(True, "Standardise Box observations by running statistics.")
    log_std: float = setting(-0.5, "Starting log deviation of Box actions, on-policy and for gSDE.")
    actor_keys: list[str] | None = setting(
        None, "The keys of a Dict observation that the policy sees; null is all."
    )
    critic_keys: list[str] | None = setting(
        None, "Those that the value or the critics see; null is the policy's."
    )
    freeze: list[str] = setting([], "Parts of the model that stay as they are, such as [encoder].")
    pretrained: str | None = setting(None, "A language model's name on the Hub, or its folder.")
    lora_rank: int = setting(16, "Of its adapter. 0 trains all of its weights.", ge=0, le=4096)
    lora_alpha: float = setting(32.0, "The adapter's output is scaled by this over the rank.", gt=0)
    lora_targets: list[str] | None = setting(
        None, "Its layers to adapt, as in [q_proj,v_proj]; null is all but the output layer."
    )
    template_kwargs: dict[str, Any] = setting({}, "For its chat template, such as `tools`.")

    def __post_init__(self) -> None:
        for name in ("actor_keys", "critic_keys"):
            if getattr(self, name) == []:
                raise ConfigError(f"model.{name} is empty. Name a key, or set it to null.")

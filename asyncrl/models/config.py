"""The `model` settings."""

from dataclasses import dataclass
from typing import Literal

from asyncrl.errors import ConfigError
from asyncrl.settings import Importable, setting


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

    def __post_init__(self) -> None:
        for name in ("actor_keys", "critic_keys"):
            if getattr(self, name) == []:
                raise ConfigError(f"model.{name} is empty. Name a key, or set it to null.")

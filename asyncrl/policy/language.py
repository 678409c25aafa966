"""What `asyncrl.load` returns for a run that trained a language model. It needs no servers."""

import tempfile
from pathlib import Path

import torch

from asyncrl.actors.history import History
from asyncrl.errors import ConfigError, writing
from asyncrl.learners import LanguageLearner
from asyncrl.models import LanguageModel


class LanguagePolicy:
    """`act` gives the next reply of a conversation, and `reset` starts another."""

    def __init__(self, model: LanguageModel, config: LanguageLearner.Config) -> None:
        self.model, self._config = model, config
        self.reset()

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._history = History()

    @torch.inference_mode()
    def act(
        self, obs: str | list[dict[str, str]], deterministic: bool = True, *, info: object = None
    ) -> str:
        """`obs` is text or chat messages, as the env gives it."""
        model, config = self.model, self._config
        messages, history = self._history.read(obs)
        prompt = self._tokens + model.chat.extension(self._tokens, messages)
        room = min(config.max_tokens, model.context or config.max_tokens) - len(prompt)
        if room <= 0:
            raise ValueError(f"The conversation is full, at {len(prompt):,} tokens. Call reset().")
        # `generate` would fill in the model's own top-k and penalties, which training did not use.
        reply: list[int] = []
        new, cache = prompt, None
        while len(reply) < min(room, config.max_reply_tokens):
            ids = torch.tensor([new], device=model.network.device)
            output = model.network(ids, cache=cache, use_cache=True, logits_to_keep=1)
            logits, cache = output.logits[0, -1] / model.temperature, output.cache
            new = [int(logits.argmax() if deterministic else logits.softmax(0).multinomial(1))]
            reply += new
            if new[0] in model.chat.ends:
                break
        self._tokens, self._history = prompt + reply, history
        return model.chat.text(reply)

    def export(self, folder: Path) -> None:
        """Write what `from_pretrained` loads. The folder appears whole or not at all."""
        if folder.suffix in (".pt2", ".onnx"):
            raise ConfigError(f"A language model is exported as a folder, not as {folder.name}.")
        is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if is_taken or not folder.parent.is_dir():
            raise ConfigError(f"{folder} must be a new or empty folder, within one that exists.")
        with writing(folder), tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as staged:
            self.model.save_pretrained(Path(staged, "model"))
            Path(staged, "model").replace(folder)

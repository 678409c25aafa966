"""The model server of a language model."""

import asyncio
import contextlib

import torch

from asyncrl.compute import devices
from asyncrl.models.chat_template import Message
from asyncrl.models.generator import Generator, Turn
from asyncrl.models.model import ModelSpec
from asyncrl.rpc import Handle, Remote, remote


class LanguageServer(Remote):
    """It also tokenises, so actors need neither transformers nor the model's files."""

    def __init__(
        self, model: ModelSpec, learner: Handle, device: str, threads: int, seed: int
    ) -> None:
        devices.select(torch.device(device))
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        self._generator = Generator(model, device)
        self._learner, self._policy = learner, model.policy
        self._version, self._loaded = -1, asyncio.Event()

    async def main(self) -> None:
        with contextlib.closing(self._generator):
            while True:
                version, weights, _ = await self._learner.weights(self._version, self._policy)
                await self._generator.load(weights)
                self._version = version
                self._loaded.set()
                self._loaded.clear()

    @remote(in_flight=100_000)  # A Loop has one call at a time.
    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        return await self._generator.reply(tokens, messages)

    @remote
    async def wait_for(self, version: int) -> None:
        """Return once every later token will come from `version` or a newer one."""
        while self._version < version:
            await self._loaded.wait()

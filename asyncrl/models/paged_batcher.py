"""Sampling by the continuous batching of transformers, for models that have only attention."""

from typing import Any

import torch

from asyncrl.extras import require
from asyncrl.models.batcher import Progress, Request
from asyncrl.models.language_model import LanguageModel

_SMALL_PAGE, _FLASH_PAGE = 4, 256
"""Tokens in a page of the cache. Only whole pages are shared, so pages are as small as the
attention allows. Flash attention reads whole pages, and the others gather single tokens."""
_TOKENS_PER_PASS = 512


class PagedBatcher:
    """A `Batcher` whose cache is in pages, which requests with a common prefix share."""

    caches_prompts = True

    def __init__(
        self, model: LanguageModel, deterministic: bool, cache_tokens: int, most_replies: int | None
    ) -> None:
        self._network = model.network
        transformers = require("transformers", "model.pretrained")
        flash = transformers.utils.generic.is_flash_attention_requested(model.network.config)
        page = _FLASH_PAGE if flash else _SMALL_PAGE
        batching = transformers.ContinuousBatchingConfig(
            page_size=page,
            num_blocks=cache_tokens // page + 2,
            max_batch_tokens=_TOKENS_PER_PASS,
            max_requests_per_batch=most_replies,
            return_logprobs=True,
            auto_switch_to_flash=False,  # It would download and run a kernel.
        )
        generation = model.generation_config(deterministic)
        self._manager = model.network.init_continuous_batching(generation, batching)

    def start(self) -> None:
        self._manager.switch_to_cb_friendly_attn(self._network, auto_switch_to_flash=False)
        with torch.inference_mode():
            self._manager.start()

    def add(self, request: Request) -> None:
        def report(output: Any) -> None:
            tokens, log_probs = output.generated_tokens, output.logprobs
            request.report(Progress(tokens, log_probs, output.is_finished(), output.error))

        self._manager.register_result_handler(request.name, report)
        if not self._manager.add_request(
            request.prompt, request.name, max_new_tokens=request.most, streaming=request.streaming
        ):
            raise RuntimeError("Generation has stopped after an error.")

    def cancel(self, name: str) -> None:
        self._manager.cancel_request(name)
        # transformers keeps the handler of a cancelled request, and with it the request's tokens.
        self._manager.register_result_handler(name, lambda _: None)

    def stop(self) -> None:
        if self._manager.is_running():
            self._manager.stop(hard_stop=True, keep_for_next_session=True)
            self._manager.batch_processor.cache.reset()  # Or prompts would match the old pages.

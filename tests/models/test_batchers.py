import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import asyncrl
from asyncrl.models.attention import avoid_cudnn_attention
from asyncrl.models.batcher import Request
from asyncrl.models.generator import Generator
from asyncrl.models.paged_batcher import PagedBatcher
from tests.hybrids import make_hybrid
from tests.models.test_language_model import say, serve, spec_of

cudnn_is_on = torch.backends.cuda.cudnn_sdp_enabled


@pytest.fixture(params=["paged", "padded"])
def folder(request, tiny, tmp_path):
    return tiny if request.param == "paged" else make_hybrid(tmp_path, "lfm2")


def test_a_streaming_request_reports_each_token_up_to_its_own_limit(folder):
    spec = spec_of(folder)

    async def work(generator):
        await generator.load(spec.build().state_dict())
        reports = asyncio.Queue()
        generator._batcher.add(Request("streaming", [1, 9, 0, 2], 4, reports.put_nowait, True))
        seen = [await reports.get()]
        while not seen[-1].finished:
            seen.append(await reports.get())
        return seen

    seen = serve(spec, work)
    tokens = seen[-1].tokens
    assert [x.tokens for x in seen] == [tokens[: i + 1] for i in range(len(tokens))]
    assert len(tokens) == 4 or tokens[-1] == 0


def test_a_cancelled_reply_leaves_the_batch(folder):
    spec = spec_of(folder, max_reply_tokens=250)

    async def work(generator):
        def count(_, inputs, named):
            sizes.append((inputs[0] if inputs else named["input_ids"]).numel())
            if sizes[-1] == 1:
                loop.call_soon_threadsafe(under_way.set)

        loop, sizes, under_way = asyncio.get_running_loop(), [], asyncio.Event()
        generator._model.chat.ends.clear()
        await generator.load(spec.build().state_dict())
        generator._model.network.register_forward_pre_hook(count, with_kwargs=True)
        long = asyncio.ensure_future(generator.reply([], say("a")))
        await under_way.wait()
        long.cancel()
        await asyncio.wait([long])
        assert not generator._unanswered
        assert len((await generator.reply([], say("w" * 245))).reply) == 8
        return sizes[-3:]

    assert serve(spec, work) == [1, 1, 1]


def test_evaluation_takes_the_likeliest_token(folder):
    spec = spec_of(folder, max_reply_tokens=6)
    model = spec.build()

    async def main():
        with contextlib.closing(Generator(spec, "cpu", deterministic=True)) as generator:
            await generator.load(model.state_dict())
            return await generator.reply([], say("wxyz"))

    turn = asyncio.run(main())
    logits = model.network(torch.tensor([turn.context + turn.reply])).logits
    assert logits[0, len(turn.context) - 1 : -1].argmax(-1).tolist() == turn.reply


@pytest.mark.parametrize(("attention", "page"), [("sdpa", 4), ("flash_attention_2", 256)])
def test_only_flash_attention_gets_large_pages(tiny, attention, page):
    model = spec_of(tiny).build()
    model.network.config._attn_implementation = attention
    batcher = PagedBatcher(model, deterministic=False, cache_tokens=512, most_replies=None)
    assert batcher._manager.continuous_batching_config.page_size == page


def test_cudnn_is_off_in_the_attention_of_sampler_learner_and_reference(folder, monkeypatch):
    def attend(*args, **kwargs):
        seen.append(cudnn_is_on())
        return real(*args, **kwargs)

    async def work(generator):
        await generator.load(model.state_dict())
        await generator.reply([], say("w"))

    seen, real = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    spec = spec_of(folder, rank=0, max_reply_tokens=3)
    model = spec.build()
    batch = asyncrl.Batch(tokens=torch.arange(12)[None], valid=torch.arange(12)[None] > 3)
    for run in (lambda _: serve(spec, work), model.log_probs, model.pretrained_log_probs):
        seen.clear()
        run(batch)
        assert set(seen) == {False}
        assert cudnn_is_on()


class Calls(torch.nn.Module):
    def forward(self, function):
        return function()


@pytest.mark.parametrize("was_on", [True, False])
def test_the_users_cudnn_setting_returns_after_passes_that_overlap_and_fail(was_on, request):
    def later_pass():
        begun.set()
        assert first_ended.wait(60)
        return cudnn_is_on()

    def first_pass():
        later.append(pool.submit(network, later_pass))
        assert begun.wait(60)
        raise ZeroDivisionError

    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    torch.backends.cuda.enable_cudnn_sdp(was_on)
    avoid_cudnn_attention(network := Calls())
    begun, first_ended, later = threading.Event(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError):
            network(first_pass)
        first_ended.set()
    assert later[0].result() is False
    assert cudnn_is_on() == was_on

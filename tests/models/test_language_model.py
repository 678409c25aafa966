import asyncio
import contextlib

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.models.config import ModelConfig
from asyncrl.models.generator import Generator
from asyncrl.models.model import ModelSpec
from asyncrl.spaces import TEXT
from tests.language import make_model, naive_log_probs, shaken


def spec_of(folder, rank=4, precision="float32", **algo):
    config = ModelConfig(pretrained=folder, lora_rank=rank)
    settings = asyncrl.GRPO.Config(**algo)
    return ModelSpec(asyncrl.LanguageModel, TEXT, config, algo=settings, precision=precision)


def say(text, role="user"):
    return [{"role": role, "content": text}]


def serve(spec, work):
    async def main():
        with contextlib.closing(Generator(spec, "cpu")) as generator:
            return await asyncio.wait_for(work(generator), 120)

    return asyncio.run(main())


def learners(model, turn):
    tokens = turn.context + turn.reply
    valid = torch.arange(len(tokens)) >= len(turn.context)
    batch = asyncrl.Batch(tokens=torch.tensor([tokens]), valid=valid[None])
    return model.log_probs(batch)[0, valid].tolist()


@pytest.mark.parametrize(("temperature", "rank"), [(1.0, 4), (0.4, 4), (2.5, 0)])
def test_sampler_and_learner_agree_before_and_after_an_update(tiny, temperature, rank):
    """The model's own top-k and penalty are not applied, and the same prompt is cached anew."""
    spec = spec_of(tiny, rank, temperature=temperature, max_reply_tokens=6)
    model = spec.build()

    async def work(generator):
        for seed in range(3):
            await generator.load(model.state_dict())
            turns = await asyncio.gather(*(generator.reply([], say("wxyz" * 5)) for _ in range(24)))
            for turn in turns:
                assert turn.log_probs == pytest.approx(learners(model, turn), abs=2e-4)
            if not seed and temperature >= 1:
                assert len({turn.reply[0] for turn in turns}) > 2
            shaken(model, seed)
            assert turns[0].log_probs != pytest.approx(learners(model, turns[0]), abs=1e-2)

    serve(spec, work)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt2", {}),
        ("qwen3", {"num_key_value_heads": 2}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 8}),
        ("gemma2", {"num_key_value_heads": 2, "sliding_window": 8, "final_logit_softcapping": 1.0}),
    ],
)
def test_they_agree_on_other_architectures_with_a_prompt_that_is_read_once(tmp_path, kind, sizes):
    spec = spec_of(make_model(tmp_path, kind=kind, **sizes), max_reply_tokens=12)
    model = shaken(spec.build(), 0)

    async def work(generator):
        generator._model.chat.ends.clear()
        await generator.load(model.state_dict())
        return await asyncio.gather(*(generator.reply([], say("wxyzc" * 5)) for _ in range(4)))

    turns = serve(spec, work)
    tokens = torch.tensor([x.context + x.reply for x in turns])
    valid = (torch.arange(tokens.shape[1]) >= len(turns[0].context)).expand_as(tokens)
    found = model.log_probs(asyncrl.Batch(tokens=tokens, valid=valid))[:, -12:]
    torch.testing.assert_close(found, torch.tensor([x.log_probs for x in turns]), atol=1e-3, rtol=0)


def test_a_reply_goes_on_through_an_update_with_no_cache_of_the_old_weights(tiny):
    spec = spec_of(tiny, max_reply_tokens=200)
    old = spec.build()
    new = shaken(spec.build(), 0)

    async def work(generator):
        generator._model.chat.ends.clear()  # So that the reply is long.
        await generator.load(old.state_dict())
        reply = asyncio.ensure_future(generator.reply([], say("wxyz")))
        while generator._prefilling or not generator._unanswered:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await generator.load(new.state_dict())
        return await reply

    turn = serve(spec, work)
    by_old, by_new = (np.isclose(turn.log_probs, learners(x, turn), atol=2e-4) for x in (old, new))
    switch = by_old.argmin()
    assert len(turn.reply) == 200
    assert switch > 0
    assert by_new[switch:].all()


def test_no_request_is_lost_to_an_update(tiny):
    spec = spec_of(tiny, max_reply_tokens=3)
    weights = spec.build().state_dict()

    async def work(generator):
        replies = []
        for _ in range(6):
            await generator.load(weights)
            replies += [asyncio.ensure_future(generator.reply([], say(x))) for x in "abcdwxyz"]
            await asyncio.sleep(0)
        return await asyncio.gather(*replies)

    assert all(len(x.reply) == len(x.log_probs) > 0 for x in serve(spec, work))


def test_a_short_reply_does_not_wait_for_a_long_one(tiny):
    spec = spec_of(tiny, max_reply_tokens=250)

    async def work(generator):
        generator._model.chat.ends.clear()
        await generator.load(spec.build().state_dict())
        long = asyncio.ensure_future(generator.reply([], say("a")))
        await asyncio.sleep(0)
        short = await generator.reply([], say("w" * 251))  # The context leaves room for 2.
        return len(short.reply), long.done(), len((await long).reply)

    assert serve(spec, work) == (2, False, 250)


@pytest.mark.parametrize("shared", [0, 40])
def test_log_probs_match_a_plain_pass_for_each_row(tiny, shared):
    model = shaken(spec_of(tiny, temperature=0.7).build(), 0)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(19, (4, 60), generator=generator)
    tokens[:, :shared] = tokens[0, :shared]
    valid = (torch.rand(4, 60, generator=generator) < 0.3) & (torch.arange(60) > 35)
    found = model.log_probs(asyncrl.Batch(tokens=tokens, valid=valid))
    naive = naive_log_probs(model.network, tokens, 0.7) * valid
    torch.testing.assert_close(found, naive, atol=1e-4, rtol=0)
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = [torch.autograd.grad(x.sum(), trained) for x in (found, naive)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_is_the_pretrained_model(tiny, rank):
    model = spec_of(tiny, rank).build()
    batch = asyncrl.Batch(tokens=torch.arange(12)[None], valid=torch.arange(12)[None] > 3)
    before = model.log_probs(batch).detach()
    shaken(model, 0)
    torch.testing.assert_close(model.pretrained_log_probs(batch), before)
    assert not torch.allclose(model.log_probs(batch), before)


def test_only_the_adapter_is_state_and_it_knows_its_model(tiny, tmp_path):
    state = spec_of(tiny).build().state_dict()
    assert {name for name in state if "lora_" not in name} == {"pretrained_digest"}
    spec_of(tiny, precision="bf16").build().load_state_dict(state)
    with pytest.raises(RuntimeError, match="trained on other weights"):
        spec_of(make_model(tmp_path, seed=1)).build().load_state_dict(state)


def test_each_turn_extends_the_last_whatever_the_template_does_to_earlier_ones(tiny):
    model = spec_of(tiny).build()
    chat, words = model.chat, model.tokenizer.convert_ids_to_tokens
    first = chat.extension([], say("ab"))
    assert words(first) == ["<user>", "ab", "<end>", "<assistant>"]
    a, end = model.tokenizer.convert_tokens_to_ids(["a", "<end>"])
    tool = ["<tool>", "w", "<end>", "<assistant>"]
    assert words(chat.extension([*first, a, end], say("w", "tool"))) == tool
    assert words(chat.extension([*first, a], say("w", "tool"))) == ["<end>", *tool]


def test_a_tool_cannot_end_its_own_turn(tiny):
    model = spec_of(tiny).build()
    words = model.tokenizer.convert_ids_to_tokens(model.chat.extension([], say("w<end>x")))
    assert words == ["<user>", *"w<end>x", "<end>", "<assistant>"]


def test_a_model_with_no_template_continues_plain_text(tmp_path):
    model = spec_of(make_model(tmp_path, template=None)).build()
    assert model.tokenizer.decode(model.chat.extension([], say("wx"))) == "wx"


def test_dropout_stays_off_in_a_model_that_is_unfrozen(tiny):
    learner = asyncrl.GRPO(model := spec_of(tiny).build())
    learner.freeze_module("default")
    learner.freeze_module("default", False)
    assert not any(layer.training for layer in model.modules())

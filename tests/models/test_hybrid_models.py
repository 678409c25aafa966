import asyncio

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import asyncrl
from asyncrl.errors import ConfigError
from asyncrl.models.config import ModelConfig
from tests.hybrids import HYBRIDS, make_hybrid
from tests.language import make_model, naive_log_probs, shaken
from tests.language_runs import rows, train_fixture  # noqa: F401
from tests.models.test_language_model import learners, say, serve, spec_of

QUICK = "qwen3_5_text", "lfm3", "mamba", "zamba2", "minimax"
KINDS = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in HYBRIDS]


def batch_of(turns):
    tokens = [torch.tensor(x.context + x.reply) for x in turns]
    valid = [torch.arange(len(x.context + x.reply)) >= len(x.context) for x in turns]
    return asyncrl.Batch(tokens=pad_sequence(tokens, True), valid=pad_sequence(valid, True))


def watch_passes(generator, at_pass):
    """Call `at_pass(shape of the tokens)` on the event loop, while each pass waits for it."""

    async def call(shape):
        at_pass(shape)
        await asyncio.sleep(0)  # The replies that it started send their requests.

    def hook(_, inputs):
        asyncio.run_coroutine_threadsafe(call(tuple(inputs[0].shape)), loop).result(60)

    loop = asyncio.get_running_loop()
    generator._model.chat.ends.clear()
    return generator._model.network.register_forward_pre_hook(hook)


async def staggered(generator, prompts):
    """The turns, and the shape of each pass. A prompt is sent during every third pass."""

    def at_pass(shape):
        shapes.append(shape)
        if len(shapes) % 3 == 0 and len(replies) < len(prompts):
            replies.append(asyncio.ensure_future(generator.reply([], say(prompts[len(replies)]))))

    shapes, replies = [], [asyncio.ensure_future(generator.reply([], say(prompts[0])))]
    with watch_passes(generator, at_pass):
        return [await reply for reply in replies], shapes


@pytest.mark.parametrize("kind", KINDS)
def test_sampler_and_learner_match_a_plain_pass_as_replies_come_and_go(tmp_path, kind):
    spec = spec_of(make_hybrid(tmp_path, kind), max_reply_tokens=8, temperature=0.7)
    model = spec.build()
    prompts = "w", "wxyzc" * 4, "xy", "zcd" * 3, "d", "c", "wx"

    async def work(generator):
        for seed in range(2):
            await generator.load(shaken(model, seed).state_dict())
            turns, shapes = await staggered(generator, prompts)
            assert len(turns) == len(prompts)
            # MiniMax has a cache of its own kind, so its replies take turns.
            assert (max(shapes)[0] > 1) == (kind != "minimax")
            batch = batch_of(turns)
            for turn, found, valid in zip(turns, model.log_probs(batch), batch.valid, strict=True):
                alone = torch.tensor([turn.context + turn.reply])
                naive = naive_log_probs(model.network, alone, 0.7)[0, -8:].tolist()
                assert turn.log_probs == pytest.approx(naive, abs=2e-5)
                assert found[valid].tolist() == pytest.approx(naive, abs=2e-5)

    serve(spec, work)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_prompt_gives_every_adapter_the_gradient_of_a_plain_pass(tmp_path, kind):
    model = shaken(spec_of(make_hybrid(tmp_path, kind)).build(), 0)
    tokens = torch.randint(19, (3, 40), generator=torch.Generator().manual_seed(0))
    tokens[:, :30] = tokens[0, :30]
    valid = (torch.arange(40) >= 30) & (torch.arange(40) < torch.tensor([[40], [33], [36]]))
    found = model.log_probs(asyncrl.Batch(tokens=tokens, valid=valid))
    naive = torch.cat([naive_log_probs(model.network, row[None]) for row in tokens]) * valid
    torch.testing.assert_close(found, naive, atol=2e-5, rtol=0)
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = [torch.autograd.grad(x.sum(), trained) for x in (found, naive)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert all(x.any() for x in gradients[0])
    assert any(".layers.0." in name for name in model.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_the_export_is_the_model_that_was_trained(tmp_path, kind):
    import transformers

    model = shaken(spec_of(make_hybrid(tmp_path / "pretrained", kind)).build(), 0)
    model.save_pretrained(tmp_path / "export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokens = torch.arange(19)[None]
    torch.testing.assert_close(
        exported(tokens).logits, model.network(tokens).logits, atol=1e-4, rtol=0
    )


def test_a_group_shares_the_reading_of_its_prompt_and_every_pass(tmp_path):
    spec = spec_of(make_hybrid(tmp_path, "lfm2"), max_reply_tokens=3)

    async def work(generator):
        await generator.load(spec.build().state_dict())
        shapes = []
        with watch_passes(generator, shapes.append):
            turns = await asyncio.gather(*(generator.reply([], say("wxyz")) for _ in range(8)))
        assert len({tuple(x.reply) for x in turns}) > 1
        return shapes

    assert serve(spec, work) == [(1, 7), (8, 1), (8, 1)]


def test_requests_wait_for_room_in_the_cache(tmp_path):
    spec = spec_of(make_hybrid(tmp_path, "lfm2"), max_tokens=10, cache_tokens=30)

    async def work(generator):
        await generator.load(spec.build().state_dict())
        shapes = []
        with watch_passes(generator, shapes.append):
            turns = await asyncio.gather(*(generator.reply([], say("wxyz")) for _ in range(8)))
        return max(shapes)[0], [len(x.reply) for x in turns]

    assert serve(spec, work) == (3, [3] * 8)


def test_a_reply_goes_on_through_an_update_with_no_state_of_the_old_weights(tmp_path):
    spec = spec_of(make_hybrid(tmp_path, "qwen3_5_text"), max_reply_tokens=200)
    old, new = spec.build(), shaken(spec.build(), 0)

    async def work(generator):
        await generator.load(old.state_dict())
        begun = asyncio.Event()
        with watch_passes(generator, lambda _: begun.set()):
            reply = asyncio.ensure_future(generator.reply([], say("wxyz")))
            await begun.wait()
            await generator.load(new.state_dict())
        return await reply

    turn = serve(spec, work)
    by_old, by_new = (np.isclose(turn.log_probs, learners(x, turn), atol=2e-5) for x in (old, new))
    switch = by_old.argmin()
    assert len(turn.reply) == 200
    assert switch > 0
    assert by_new[switch:].all()


def test_a_pass_that_fails_reaches_the_caller(tmp_path):
    spec = spec_of(make_hybrid(tmp_path, "lfm2"))

    async def work(generator):
        await generator.load(spec.build().state_dict())
        with pytest.raises(RuntimeError, match=r"(?s)Generation failed.*index out of range"):
            await generator.reply([1000], say("w"))
        assert (await generator.reply([], say("w"))).reply

    serve(spec, work)


@pytest.mark.parametrize(
    ("kind", "target", "reason"),
    [("mamba", "dt_proj", "no effect"), ("zamba2", "q_proj", "shares its weight")],
)
def test_a_target_whose_adapter_would_not_work_is_refused(tmp_path, kind, target, reason):
    config = ModelConfig(pretrained=make_hybrid(tmp_path, kind), lora_targets=[target])
    with pytest.raises(ConfigError, match=f"lora_targets has {target}.*{reason}"):
        asyncrl.LanguageModel(config)


def test_a_model_that_keeps_its_state_elsewhere_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is a rwkv model"):
        spec_of(make_model(tmp_path, kind="rwkv")).build()


def copying():
    return asyncrl.prompt_env(list("wxyz"), lambda prompt, reply: float(reply == prompt))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_it_learns_and_is_evaluated(train, tmp_path, kind):
    run = train(
        "grpo",
        env=copying,
        model={"pretrained": make_hybrid(tmp_path, kind, hidden_size=128)},
        algo={"batch_size": 64, "group_size": 16, "max_lag": 0, "lr": 2e-3, "kl_coef": 0.03},
        actors={"loops": 64},
        stop={"steps": 10_000, "score": 0.9},
    )
    assert rows(run)[0]["return_mean"] < 0.3
    assert max(row["learner/log_prob_gap"] for row in rows(run)) < 1e-4
    assert asyncrl.evaluate(run.dir, episodes=20)["returns"] == [1] * 20
    assert asyncrl.load(run.dir).act("x") == "x"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_sampler_and_learner_agree_in_bf16_over_two_turns(train, tmp_path, rank):
    model = {"pretrained": make_hybrid(tmp_path, "qwen3_5_text"), "lora_rank": rank}
    run = train("grpo", model=model, precision="bf16", algo={"max_lag": 0, "max_reply_tokens": 5})
    assert max(row["learner/log_prob_gap"] for row in rows(run)) < 0.02

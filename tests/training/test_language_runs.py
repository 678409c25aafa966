import asyncio
import collections
from typing import ClassVar

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asyncrl
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import changes_of
from asyncrl.planning.check import check
from asyncrl.runs import artifacts, checkpoints
from tests.language import AsyncHangs, Hangs, Lookup
from tests.language_runs import Recorder, rows, train_fixture  # noqa: F401


@pytest.mark.slow
def test_it_learns_a_tool_task_from_chance_and_the_export_plays_it(train, shell):
    import transformers

    run = train(
        "grpo",
        launcher="local",
        # The KL term keeps it exploring. Without it, some runs settle on wrong answers for good.
        algo={"batch_size": 64, "group_size": 8, "kl_coef": 0.03},
        actors={"loops": 128},
        stop={"steps": 40_000, "score": 0.975},
    )
    assert rows(run)[0]["return_mean"] < 0.1
    assert max(row["policy_lag_max"] for row in rows(run)) == 1
    returns = asyncrl.evaluate(run.dir, episodes=200)["returns"]
    assert returns.count(1) > 180

    shell("asyncrl", "export", run.dir, "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained(shell.folder / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(shell.folder / "exported")
    assert (model.generation_config.top_k, model.generation_config.repetition_penalty) == (0, None)
    policy, env = asyncrl.load(run.dir), Lookup()
    for seed in range(8):
        policy.reset()
        key, _ = env.reset(seed=seed)
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": key}], add_generation_prompt=True, return_tensors="pt"
        )
        torch.testing.assert_close(
            model(**asked).logits, policy.model.network(**asked).logits, atol=1e-3, rtol=0
        )
        assert env.step(policy.act(env.step(policy.act(key))[0]))[4]["is_success"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": {"lora_rank": 0}}, {"precision": "bf16", "model": {"lora_rank": 0}}],
    ids=["adapter", "whole", "bf16"],
)
def test_sampler_and_learner_agree_at_lag_0_after_every_update(train, settings):
    algo = {"max_lag": 0, "temperature": 1.7, "max_reply_tokens": 5, "kl_coef": 0.1}
    run = train(env=Chatty, algo=algo, **settings)
    assert len(set((run.dir / "digests.txt").read_text().split()[1::2])) == 4
    gaps = [row["learner/log_prob_gap"] for row in rows(run)]
    assert max(gaps) < (0.02 if "precision" in settings else 1e-4)


class Chatty(Lookup):
    def step(self, reply):
        obs, _, *rest = super().step(reply)
        return obs, len(reply) + reply.count("a"), *rest


class Noting(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            await self.agent.act(step)  # Thought better of, so it leaves no trace.
            reply = await self.agent.act(step)
            step = await self.step(reply)
            table = [ord(x) for x in self.env.table.values()]
            extras = {"table": np.array(table), "letters": len(reply)}
            await self.agent.observe(reply, step._replace(reward=1.5), extras)


def test_a_group_is_one_seed_and_a_conversation_is_the_very_tokens_that_were_sampled(train, tiny):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    algo = {"max_reply_tokens": 40, "batch_size": 32, "temperature": 5}
    run = train(loop=Noting, algo=algo, actors={"loops": 32}, stop={"steps": 128})
    assert run.summary["return_mean"] < 1  # The env's own.
    tables, retokenised = set(), 0
    for batch in Recorder.batches:
        assert (batch.reward == 3).all()
        assert (batch.extras["table"] == batch.extras["table"][:, :1]).all()
        tables |= {tuple(x) for x in batch.extras["table"][:, 0, 0]}
        each = batch.rows()
        for tokens, turn, letters in zip(
            each.tokens, each.turn, each.extras["letters"], strict=True
        ):
            assert tokenizer.convert_ids_to_tokens(tokens[[0, 2, 3]]) == [
                "<user>",
                "<end>",
                "<assistant>",
            ]
            assert list(turn[:5]) == [-1] * 4 + [0]
            for number in range(2):
                reply = [x for x in tokens[turn == number].tolist() if x]
                text = tokenizer.decode(reply)
                assert len(text) == letters[number]
                retokenised += tokenizer.encode(text, add_special_tokens=False) != reply
    assert len(tables) > 4
    assert retokenised


class Uneven(Lookup):
    """Each seed's last episode is slow."""

    resets: ClassVar = collections.Counter()

    def reset(self, *, seed=None, options=None):
        self.resets[seed] += 1
        self.slow = self.resets[seed] == 4 and len(self.resets) % 3 == 1
        return super().reset(seed=seed)

    async def step(self, reply):
        await asyncio.sleep(0.3 * self.slow)
        obs, _, *rest = super().step(reply)
        return obs, list(self.resets).index(self.np_random_seed) / 2, *rest


def test_every_admitted_episode_is_trained_on_within_the_lag(train):
    Uneven.resets.clear()
    run = train(env=Uneven, algo={"max_lag": 2}, actors={"loops": 24}, stop={"steps": 128})
    order = [int(x) for batch in Recorder.batches for x in batch.reward[:, 0]]
    assert set(order) >= set(range(len(order) - 4))
    assert len(set(order)) == len(order)
    assert order != sorted(order)
    assert max(row["policy_lag_max"] for row in rows(run)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("env", [Hangs, AsyncHangs])
def test_a_hung_tool_is_timed_out_counted_and_named(train, env):
    run = train("grpo", env=env, launcher="local", algo={"tool_timeout": 3})
    assert (run.summary["status"], run.summary["restarts"]) == ("finished", 0)
    assert run.summary["env_steps"] == 2 * run.summary["episodes"] - 1
    assert any(row.get("loop/timeouts") for row in rows(run))
    log = (run.dir / "logs/actor-0.log").read_text()
    assert f"{env.__name__} (env 0) at step 1 took more than algo.tool_timeout=3 s" in log


def test_a_conversation_that_outgrows_the_context_is_truncated_and_counted(train):
    run = train(env={"factory": Lookup, "kwargs": {"padding": 300}}, stop={"steps": 16})
    assert rows(run)[0]["loop/out_of_room"] == 1
    for batch in Recorder.batches:
        assert batch.tokens.shape == (2, 4, 5)
        assert (batch.tokens[..., 0] == 1).all()
    assert run.summary["length_mean"] == 1


def test_prompts_that_never_fit_end_the_run(train):
    with pytest.raises(asyncrl.PartFailed, match=r"200 episodes .* raise algo.max_tokens"):
        train(algo={"max_tokens": 3, "batch_size": 80})


class Breaks(Lookup):
    broken = False

    def step(self, reply):
        if self.called and not Breaks.broken:
            Breaks.broken = True
            raise OSError("The sandbox has gone.")
        return super().step(reply)


def test_an_episode_whose_env_breaks_is_trained_on_as_failed(train):
    Breaks.broken = False
    run = train(env=Breaks, faults={"restarts": 1})
    assert run.summary["restarts"] == 1
    assert all((batch.turn.max(-1) == 1).all() for batch in Recorder.batches)
    assert sum(batch.failed.sum() for batch in Recorder.batches) == 1


def test_it_evaluates_resumes_and_keeps_samples(train):
    run = train("grpo", env=Chatty, eval={"every": 32, "episodes": 4})
    assert run.summary["best_eval_return"] is not None
    saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find("best"))
    assert all("lora_" in x or "digest" in x for x in saved["learner"]["modules"]["default"])
    digest = run.summary["weights_digest"]
    run = asyncrl.resume(run.dir, stop={"steps": 64}, quiet=True)
    assert (run.summary["env_steps"], run.summary["updates"]) == (64, 4)
    assert (run.dir / "digests.txt").read_text().count(f"3 {digest}") == 2

    best, worst, *_ = rows(run, "conversations.jsonl")
    assert [x["role"] for x in best["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert best["reward"] >= worst["reward"]
    shown = EventAccumulator(str(run.dir / "tensorboard")).Reload().Tensors("conversation/best")
    text = shown[0].tensor_proto.string_val[0].decode()
    assert f"    user: {best['messages'][0]['content']}\n" in text
    assert "conversations.jsonl" not in artifacts.collect(run.dir)


@pytest.mark.slow
def test_two_learners_two_actors_and_a_killed_model_server(tiny, shell):
    process = shell.start(
        *f"asyncrl train algo=grpo model.pretrained={tiny} run.dir=run run.log_seconds=0".split(),
        *["env.factory=tests.training.test_language_runs.Chatty", "learners.count=2"],
        *["actors.processes=2", "actors.loops=8", "algo.batch_size=24", "algo.max_lag=0"],
        *["algo.max_reply_tokens=4", "stop.steps=960"],
    )
    talk = shell.folder / "run/conversations.jsonl"
    shell.wait_until(lambda: talk.exists() and talk.stat().st_size, 180)
    next(x for x in process.children(recursive=True) if x.name() == "model-server").kill()
    assert process.wait(300) == 0, process.communicate()
    run = asyncrl.Run(shell.folder / "run")
    assert run.summary["restarts"] == 1
    assert max(row["learner/log_prob_gap"] for row in rows(run)) < 1e-4
    assert rows(run)[-1]["return_mean"] > rows(run)[0]["return_mean"]


class History(Lookup):
    """It gives the whole conversation each time."""

    first = "user"

    def step(self, reply):
        obs, *rest = super().step(reply)
        said = [{"role": self.first, "content": self.key}, {"role": "assistant", "content": "?"}]
        return obs and said + obs, *rest


class Rewrites(History):
    first = "system"


class Strips(asyncrl.Loop):
    async def run_episode(self):
        reply = await self.agent.act(await self.reset()) + "!"
        await self.agent.observe(reply, await self.step(reply))


class SkipsTheLast(asyncrl.Loop):
    async def run_episode(self):
        reply = await self.agent.act(await self.reset())
        await self.agent.observe(reply, step := await self.step(reply))
        await self.step(await self.agent.act(step))


class OwnTool(asyncrl.Loop):
    async def run_episode(self):
        await self.agent.act(step := await self.reset())
        reply = await self.agent.act(step._replace(obs="z"))
        await self.agent.observe(reply, await self.step(reply))


def test_a_loop_may_answer_a_reply_itself(train):
    train(loop=OwnTool, stop={"steps": 16})
    assert (Recorder.batches[0].valid.sum(-1) == 2).all()
    assert (Recorder.batches[0].turn[..., 4] == 0).all()


def test_an_env_may_repeat_the_conversation(train):
    train(env=History, stop={"steps": 16})
    assert Recorder.batches[0].tokens.shape[-1] == 11


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": Rewrites}, "can only grow"),
        ({"loop": Strips}, "needs the very reply"),
        ({"loop": SkipsTheLast}, "its reward would be lost"),
    ],
)
def test_what_would_part_text_from_tokens_is_refused(train, settings, message):
    with pytest.raises(asyncrl.PartFailed, match=message):
        train(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "cartpole"}, "needs a single env with a Text action space"),
        ({"model": {"pretrained": None}}, "Name a language model"),
        ({"model": {"pretrained": "/no/such/folder"}}, "There is no such folder"),
        ({"model": {"lora_targets": ["nothing"]}}, "model.lora_targets does not fit"),
        ({"model": {"lora_targets": ["q_proj", "v_prj"]}}, "no layer v_prj. Did you mean v_proj"),
        ({"model": {"hidden": [8]}}, "model.hidden is not for language models"),
        ({"algo": {"batch_size": 6}}, "whole groups"),
        ({"algo": {"tool_timeout": 500}}, "faults.timeout=300 would replace the actor"),
        ({"repeatable": True}, "repeatable=true is not for language models"),
    ],
)
def test_bad_settings_are_refused_before_any_work(train, settings, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(**settings)


def test_other_algorithms_point_to_grpo():
    with pytest.raises(asyncrl.ConfigError, match="Use algo=grpo"):
        asyncrl.train("ppo", env=Lookup)
    with pytest.raises(asyncrl.ConfigError, match="only for language models"):
        asyncrl.train("ppo", env="cartpole", model={"pretrained": "any"})


async def judge(item, reply):
    return item["worth"]


@pytest.mark.parametrize("reward", [judge, lambda item, reply: item["worth"]])
def test_prompts_and_a_reward_make_an_env_that_keeps_the_contract(tiny, reward):
    prompts = [
        {"prompt": "a", "worth": 1},
        {"prompt": [{"role": "user", "content": "b"}], "worth": 3},
    ]
    settings = {"model": {"pretrained": tiny}, "env": lambda: asyncrl.prompt_env(prompts, reward)}
    verdict = check(Composer().compose(changes_of({"algo": "grpo"}) + changes_of(settings)), 400)
    assert (verdict.breaches, verdict.warnings) == ([], [])
    assert Composer().algorithms([verdict.plan.spec.model.spaces.action]) == ["grpo"]
    assert 1.8 < float(verdict.facts[-1].split("return ")[1].split(",")[0]) < 2.2


@pytest.mark.parametrize("prompts", ["a prompt", [], [{"question": "a"}], iter("ab")])
def test_prompts_of_another_form_are_refused(prompts):
    with pytest.raises(asyncrl.ConfigError, match="prompt"):
        asyncrl.prompt_env(prompts, judge)

import json
from dataclasses import dataclass
from typing import ClassVar

import pytest

import asyncrl
from asyncrl.runs import checkpoints, digests
from tests.language import make_model
from tests.levels import KINDS, Bonus, Levels, TextLevels
from tests.probes import Counter

STRICT = {"algo": {"max_lag": 0}, "stop": {"window": 8}}


class Diary(asyncrl.Callback):
    calls: ClassVar[list] = []

    def on_start(self, metrics):
        Diary.calls = [("start", metrics["env_steps"])]

    def on_batch(self, metrics):
        assert metrics["updates"] == self.learner.updates and "learner/loss" in metrics
        Diary.calls.append(("batch", metrics["env_steps"]))
        self.log("twice", 2 * metrics["env_steps"])

    def on_evaluation(self, metrics):
        Diary.calls.append(("evaluation", metrics["eval/env_steps"]))

    def on_end(self, metrics):
        assert asyncrl.load(self.run_dir).act([0.0]) in (0, 1)
        Diary.calls.append(("end", metrics["env_steps"]))


class Climb(asyncrl.Callback):
    """Level 1 from the start, and one more after each batch."""

    def __init__(self, by="attribute", top=100):
        self.by, self.top, self.level = by, top, 0

    def on_start(self, metrics):
        if not self.level:
            self.on_batch(metrics)

    def on_batch(self, metrics):
        if self.level < self.top:
            self.level += 1
            if self.by == "attribute":
                self.set_env_attr("level", self.level)
            else:
                self.call_env_method("add")


def calling(function, hook="on_batch"):
    return type("Calling", (asyncrl.Callback,), {hook: function})


def returns(run):
    return [row["return_mean"] for row in run.metrics]


def test_the_hooks_come_in_order_and_change_no_weights(train):
    settings = {"env": Counter, "eval": {"every": 96, "episodes": 1}}
    run = train(callbacks=Diary, **settings)
    batches = [("batch", steps) for steps in (32, 64, 96)]
    ending = [("evaluation", 96), ("batch", 128), ("evaluation", 128), ("end", 128)]
    assert Diary.calls == [("start", 0), *batches, *ending]
    assert [row["callback/twice"] for row in run.metrics] == [64, 128, 192, 256]
    assert run.summary["weights_digest"] == train(**settings).summary["weights_digest"]


@pytest.mark.parametrize("stop", [lambda self: self.stop(), lambda self: False])
@pytest.mark.parametrize("hook", ["on_batch", "on_evaluation"])
def test_a_callback_stops_the_run_with_no_further_batch(train, hook, stop):
    enough = calling(lambda self, x: stop(self) if x["env_steps"] == 64 else None, hook)
    run = train(env=Counter, callbacks={"enough": enough}, eval={"every": 32, "episodes": 1})
    assert run.summary["status"] == "finished" and run.summary["stopped_by"] == "callbacks.enough"
    assert run.summary["env_steps"] == run.metrics[-1]["eval/env_steps"] == 64


def test_what_a_callback_saves_is_kept_and_can_be_resumed(replay_train):
    def save(self, metrics):
        if metrics["env_steps"] == 48:
            assert self.save("early") == self.run_dir / "checkpoints/early.pt"
            self.save()

    settings = {"checkpoint": {"seconds": 0, "keep": 1}, "stop": {"steps": 96}}
    run = replay_train("dqn", env=Counter, callbacks=calling(save), **settings)
    names = {path.stem for path in (run.dir / "checkpoints").iterdir()}
    assert names == {"early", "kept-000000048", "step-000000096"}
    assert asyncrl.evaluate(run, 1, checkpoint=48)["env_steps"] == 48
    again = asyncrl.resume(run, checkpoint="early", stop={"steps": 64}, quiet=True)
    assert again.summary["env_steps"] == 64


@pytest.mark.parametrize("by", ["attribute", "method"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_reaches_every_training_env_with_the_next_weights(record, kind, by):
    evaluation = {"every": 1000, "episodes": 2}
    run, batches = record(env=KINDS[kind], callbacks=Climb(by), eval=evaluation, **STRICT)
    levels = [set(batch.reward.flatten().tolist()) - {0} for batch in batches]
    assert levels == [{level + 1} for level in range(len(batches))] and len(batches) >= 4
    assert run.summary["best_eval_return"] == 0


def test_a_change_reaches_whole_groups_of_text_envs(tmp_path):
    run = asyncrl.train(
        "grpo",
        env=TextLevels,
        callbacks=Climb("method"),
        model={"pretrained": make_model(tmp_path / "model")},
        algo={"batch_size": 4, "group_size": 2, "max_reply_tokens": 1, "max_lag": 0},
        actors={"loops": 3},
        stop={"steps": 12, "window": 4},
        eval={"every": 100, "episodes": 2},
        run={"dir": tmp_path / "run", "log_seconds": 0},
        launcher="inline",
    )
    assert returns(run) == [1, 2, 3]
    assert (run.summary["info/is_success"], run.metrics[-1]["eval/info/is_success"]) == (1, 0)


def test_a_curriculum_repeats_on_any_layout(train):
    settings = {"env": Levels, "callbacks": Climb, "stop": {"steps": 256}}
    inline = train(**settings)
    apart = train(launcher="local", actors={"processes": 2, "loops": 2}, **settings)
    assert digests.read(inline.dir) == digests.read(apart.dir)
    assert returns(inline) == returns(apart) and apart.summary["repeatable"]


@pytest.mark.parametrize("kind", ["single", "tensors"])
@pytest.mark.parametrize("by", ["attribute", "method"])
def test_a_resumed_run_has_its_level_and_its_callbacks_attributes(train, kind, by):
    run = train(env=KINDS[kind], callbacks=Climb(by), **STRICT)
    asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    assert returns(run) == [1, 2, 3, 4, 5, 6]
    saved = checkpoints.read(run.dir / "checkpoints/step-000000192.pt")["callbacks"]
    assert len(saved["changes"]) == (1 if by == "attribute" else 7)
    asyncrl.resume(run, stop={"steps": 224}, callbacks={"climb": None}, quiet=True)
    assert returns(run)[-1] == 0


@pytest.mark.parametrize(("fault", "launcher"), [("raise", "inline"), ("exit", "local")])
def test_an_env_that_is_made_again_has_each_call_once(train, tmp_path, fault, launcher):
    """The wrapper's count is also saved as its state."""
    kwargs = {"fault": fault, "marker": str(tmp_path / "marker")}
    run = train(
        env={"factory": Levels, "kwargs": kwargs, "wrappers": [Bonus]},
        callbacks=Climb("method", top=3),
        run={"info_keys": ["bonus"]},
        checkpoint={"seconds": 0},
        faults={"restarts": 1},
        launcher=launcher,
        **STRICT,
    )
    assert run.summary["restarts"] == 1
    assert run.summary["return_mean"] == run.summary["info/bonus"] == 3
    asyncrl.resume(run, stop={"steps": 160}, launcher="inline", quiet=True)
    assert run.summary["return_mean"] == run.summary["info/bonus"] == 3


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_change_reaches_the_envs_of_an_off_policy_run(replay_train, repeatable):
    settings = {"repeatable": repeatable, "stop": {"window": 8}, "algo": {"updates_per_step": 0.1}}
    run = replay_train("dqn", env=Levels, callbacks=Climb(top=3), **settings)
    assert (returns(run)[0], returns(run)[-1]) == (1, 3)


def test_a_callbacks_own_state_dict_is_saved(train):
    class Counting(asyncrl.Callback):
        batches = 0

        def on_batch(self, metrics):
            self.batches += 1
            self.log("batches", self.batches)

        def state_dict(self):
            return {"tens": 10 * self.batches}

        def load_state_dict(self, state):
            self.batches = state["tens"]

    run = asyncrl.resume(train(env=Counter, callbacks=Counting), stop={"steps": 160}, quiet=True)
    assert run.metrics[-1]["callback/batches"] == 41


def test_instances_are_named_by_their_class_and_their_arguments(train):
    @dataclass
    class Note(asyncrl.Callback):
        values: dict

        def on_batch(self, metrics):
            self.log("note", self.values["a.b"])

    run = train(env=Levels, callbacks=[Climb("method", top=2), Climb, Note({"a.b": 7})])
    first = {"_target_": f"{__name__}.Climb", "by": "method", "top": 2}
    assert run.config["callbacks"]["climb"] == first and len(run.config["callbacks"]) == 3
    assert run.metrics[0]["callback/note"] == 7


def changed():
    made = Climb()
    made.top = 3
    return made


async def waiting(self, metrics):
    pass


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (calling(lambda self, x: None, "on_eval"), "on_eval, which is never called"),
        (calling(lambda self: True, "_on_step"), "The hooks are on_start, on_batch"),
        (calling(lambda self, x: None, "onbatch"), "onbatch, which is never called"),
        (calling(lambda self: None), r"must take \(self, metrics\)"),
        (calling(waiting), "plain `def`"),
        (asyncrl.Callback, "does nothing"),
        (Counter, "subclass of asyncrl.Callback"),
        ({"_target_": Climb}, "callbacks go by name"),
        ({"a": {"_target_": Climb, "tip": 1}}, "callbacks.a.tip.*Did you mean top"),
        ({"a": {"_target_": Diary, "tip": 1}}, "Unknown key callbacks.a.tip"),
        (changed(), "Climb.top was set after"),
        (Climb(top=object()), "config.yaml cannot hold"),
    ],
)
def test_a_callback_that_would_not_work_is_refused_before_the_run(
    train, tmp_path, callbacks, message
):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env=Levels, callbacks=callbacks)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda self: self.set_env_attr("levle", 1), "no attribute levle. Did you mean level"),
        (lambda self: self.call_env_method("level"), "no method level"),
        (lambda self: self.set_env_attr("level", object()), "given for level is saved"),
        (lambda self: self.save("best"), "cannot save as 'best'"),
        (lambda self: self.save("../a"), "cannot save as"),
    ],
)
def test_a_wrong_request_fails_in_the_hook(train, act, message):
    with pytest.raises(asyncrl.PartFailed, match=message):
        train(env=Levels, callbacks=calling(lambda self, _: act(self)))


MODULE = """
import asyncrl

class Lift(asyncrl.Callback):
    def __init__(self, level):
        self.level = level

    def on_start(self, metrics):
        self.set_env_attr("length", self.level)
"""


def test_its_module_is_saved_and_a_pulled_run_needs_trust(train, tmp_path, monkeypatch):
    (tmp_path / "lift.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    run = train(env="CartPole-v1", callbacks={"lift": {"_target_": "lift.Lift", "level": 1}})
    assert (run.dir / "modules/lift.py").read_text() == MODULE
    registry = tmp_path / "registry.yaml"
    asyncrl.publish(run, registry)
    pulled = asyncrl.pull(run.id, registry, tmp_path / "pulled")
    with pytest.raises(asyncrl.ConfigError, match=r"callbacks.lift._target_=lift.Lift"):
        asyncrl.resume(pulled, stop={"steps": 160})
    again = asyncrl.resume(pulled, stop={"steps": 160}, trust=True, quiet=True)
    assert again.summary["env_steps"] == 160


@pytest.mark.slow
def test_from_the_shell_an_actor_that_joins_has_the_level(shell):
    (shell.folder / "joined.py").write_text(
        "import asyncrl\n"
        "from tests.levels import Levels\n"
        "class Numbered(Levels):\n"
        "    def __init__(self, index):\n"
        "        super().__init__()\n"
        "        self.index = index\n"
        "    def step(self, action):\n"
        "        *rest, info = super().step(action)\n"
        "        return *rest, {'guest': self.level} if self.index >= 2 else {}\n"
        "class Once(asyncrl.Callback):\n"
        "    def on_start(self, metrics):\n"
        "        self.call_env_method('add', amount=5)\n"
        "    def on_batch(self, metrics):\n"
        "        return 'info/guest' not in metrics\n"
    )
    line = """asyncrl train env=joined.Numbered +callbacks.once._target_=joined.Once run.dir=run
        actors.loops=2 algo.rollout=8 algo.batch_size=32 algo.epochs=1 run.info_keys=[guest]
        network.listen=true network.interface=lo stop.seconds=100"""
    process = shell.start(*line.split())
    shell.wait_until((shell.folder / "run/checkpoints").exists)
    shell("asyncrl", "join", "run", "--interface", "lo")
    assert process.wait() == 0
    summary = json.loads((shell.folder / "run/summary.json").read_text())
    assert (summary["stopped_by"], summary["info/guest"]) == ("callbacks.once", 5)

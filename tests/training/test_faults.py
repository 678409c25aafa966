import time

import psutil
import pytest

import asyncrl
from asyncrl import PartFailed
from tests.probes import Counter, Faulty


@pytest.fixture
def fails(train, tmp_path):
    """Train in real processes until the run fails with `message`, and check what is left."""

    def run(message, algo="ppo", /, **settings):
        with pytest.raises(PartFailed, match=f"(?s){message}"):
            train(
                algo, **{"launcher": "local", "stop": {"steps": 10**9}, "compile": False} | settings
            )
        failed = asyncrl.Run(tmp_path / "run-0")
        assert failed.summary["status"] == "failed"
        assert not psutil.Process().children()
        return failed

    return run


@pytest.mark.parametrize(
    ("fault", "field"),
    [
        ("nan obs", r"obs\[0\] is nan"),
        ("inf obs", r"obs\[0\] is inf"),
        ("nan reward", "reward is nan"),
        ("inf reward", "reward is -inf"),
        ("shape", "obs has shape"),
    ],
)
def test_a_nan_names_the_env_step_and_field_and_the_last_checkpoint_is_finite(fails, fault, field):
    env = {"factory": Faulty, "kwargs": {"fault": fault}}
    run = fails(rf"Faulty \(env \d\) at step 50: {field}", env=env, launcher="inline")
    assert asyncrl.evaluate(run, 1)["env_steps"] >= 128
    assert all(x.isfinite().all() for x in asyncrl.load(run).model.state_dict().values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"actor-0 failed.*probes\.py.*the simulator broke.*Raised by .*Faulty"),
        ("exit", "actor-0 exited with code 3"),
        ("sys.exit", r"actor-0 failed.*sys\.exit\(0\)"),
        ("segfault", r"actor-0 was killed by signal 11.*probes\.py"),
        ("hang", r"actor-0 failed.*at step 50 has not answered for 2 s.*time\.sleep\(3600\)"),
    ],
)
def test_an_env_that_raises_dies_or_hangs_ends_the_run_by_name(fails, fault, message):
    fails(message, env={"factory": Faulty, "kwargs": {"fault": fault}}, faults={"timeout": 2})


def test_a_loop_that_never_awaits_ends_the_run(fails):
    class Spinning(asyncrl.Loop):
        async def run_episode(self):
            while True:
                pass

    fails("A Loop has not answered.*run_episode", env=Counter, loop=Spinning, faults={"timeout": 2})


def test_a_slow_constructor_and_a_slow_learner_are_no_fault(train):
    class Sluggish(Counter):
        def __init__(self):
            super().__init__()
            time.sleep(0.7)

    class Pondering(asyncrl.PPO):
        def finish(self, model, batch):
            time.sleep(0.7)

    settings = {"actors": {"loops": 1}, "stop": {"steps": 64}, "faults": {"timeout": 0.5}}
    assert train(Pondering, env=Sluggish, launcher="local", **settings).summary["env_steps"] == 64


def test_a_loss_that_diverges_ends_the_run_and_is_not_saved(fails):
    class Diverging(asyncrl.PPO):
        def loss(self, model, batch):
            return super().loss(model, batch) / (self.updates < 3)

    run = fails("learner failed.*diverged", Diverging, env=Counter, checkpoint={"seconds": 0})
    assert all(x.isfinite().all() for x in asyncrl.load(run).model.state_dict().values())


def test_a_model_server_that_raises_is_named(fails):
    class Broken(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            raise KeyError("no such head")

    class BrokenPPO(asyncrl.PPO):
        Model = Broken

    fails("raised in model-server.*no such head", BrokenPPO, env=Counter, inference="server")


def test_a_service_that_raises_is_named_with_its_traceback(fails):
    class Broken(asyncrl.Remote):
        @asyncrl.remote
        def score(self):
            return 1 / 0

    class Calling(asyncrl.Loop):
        async def run_episode(self):
            await self.services["judge"].score()

    message = r"services\.judge\.score raised.*in score.*ZeroDivisionError"
    fails(message, env=Counter, loop=Calling, services={"judge": Broken})


def test_an_evaluation_that_raises_is_named(fails):
    class Shy(asyncrl.Loop):
        async def run_episode(self):
            assert self.training, "not in public"
            await super().run_episode()

    fails("evaluator.*not in public", env=Counter, loop=Shy, eval={"every": 32})

"""An algorithm brings its own source of batches, with no edit to the package."""

import numpy as np
import pytest

import asyncrl
from asyncrl import Batch, ConfigError, PartFailed
from tests.probes import Counter, Match, Recorder


class Lessons(asyncrl.Source):
    """The right answers of `Match`, which no Loop has played."""

    def __init__(self):
        self.rounds = 0

    async def take(self):
        self.rounds += 1
        self.log("rounds", self.rounds)
        obs = self.np_random.choice([-1, 1], (self.algo.batch_size, 1)).astype(np.float32)
        return asyncrl.Round(Batch(obs=obs, action=(obs[:, 0] > 0).astype(int)), len(obs))

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class Taught(asyncrl.Learner):
    class Family(asyncrl.Family):
        Source = Lessons

    def loss(self, model, batch):
        return -model(batch).policy.log_prob(batch.action).mean()


@pytest.fixture
def teach(tmp_path):
    def run(algorithm=Taught, name="run", **settings):
        usual = {"algo": {"batch_size": 32, "lr": 0.01}, "stop": {"steps": 640}, "env": Match}
        usual |= {"launcher": "inline", "run": {"dir": tmp_path / name, "log_seconds": 0}}
        return asyncrl.train(algorithm, quiet=True, **usual | settings)

    return run


def test_it_trains_with_no_actors_and_is_evaluated_saved_and_resumed(teach):
    run = teach(launcher="local", eval={"every": 640})
    assert run.summary["best_eval_return"] == 1 and run.summary["updates"] == 20
    assert not list((run.dir / "logs").glob("actor*"))
    assert run.summary["weights_digest"] == teach(name="again").summary["weights_digest"]
    asyncrl.resume(run, stop={"steps": 704}, quiet=True)
    assert [x["source/rounds"] for x in run.metrics if "source/rounds" in x] == list(range(1, 23))


def test_a_source_can_play_an_env_itself_and_report_its_episodes(teach):
    closed = []

    class Playing(Lessons):
        async def take(self):
            self.env = self.make_env()
            self.env.reset(seed=0)
            taken = await super().take()
            taken.episodes = [asyncrl.Episode(self.rounds, 1)]
            return taken

        async def close(self):
            closed.append(self.spaces.action == self.env.action_space)

    class Played(Taught):
        class Family(asyncrl.Family):
            Source = Playing

    run = teach(Played, stop={"score": 5, "window": 1})
    assert run.summary["episodes"] == 5 and closed == [True]


def test_a_loop_source_chooses_what_to_train_on(record):
    class Twice(asyncrl.LoopSource):
        async def updates(self, round):
            yield round.batches
            yield round.batches

    class Repeating(Recorder):
        class Family(asyncrl.OnPolicyFamily):
            Source = Twice

    run, batches = record(Repeating, env=Counter)
    assert run.summary["env_steps"] == 128 and len(batches) == 8


class Plain(Lessons):
    def take(self):
        pass


class Bare(Lessons):
    async def take(self):
        return (await super().take()).batches


class Slow(Lessons):
    async def take(self):
        raise TimeoutError("the database did not answer")


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (asyncrl.Source, ConfigError, "that defines take"),
        (dict, ConfigError, "subclass of asyncrl.Source"),
        (Plain, ConfigError, "must be an `async def`"),
        (asyncrl.LoopSource, ConfigError, "needs a setting rollout"),
        (Bare, PartFailed, r"must give an asyncrl\.Round"),
        (Slow, PartFailed, "the database did not answer"),
    ],
)
def test_a_source_that_cannot_work_is_refused(teach, source, error, message):
    class Broken(Taught):
        class Family(asyncrl.Family):
            Source = source

    with pytest.raises(error, match=message):
        teach(Broken)


def test_a_learner_with_no_family_is_told_what_it_needs(teach):
    with pytest.raises(ConfigError, match="or have a Family"):
        teach(type("Orphan", (asyncrl.Learner,), {}))

"""Rewards and tools that limit their time with SIGALRM, which needs the main thread."""

import asyncio
import itertools
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import asyncrl
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import changes_of
from asyncrl.planning.check import check
from tests.language import Lookup
from tests.language_runs import Recorder, train_fixture  # noqa: F401

pytestmark = pytest.mark.timeout(method="thread")  # Its usual method takes the alarm for itself.

LAUNCHERS = ["inline", pytest.param("local", marks=pytest.mark.slow)]


def verified(item=None, reply=None):
    from math_verify import parse, verify

    try:
        return float(verify(parse("$1/2$"), parse(r"So $\boxed{0.5}$")))
    except BaseException:
        return 0.0


def maths():
    return asyncrl.prompt_env(["a"], verified)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_math_verify_marks_a_right_answer(train, launcher):
    run = train("grpo", env=maths, launcher=launcher, eval={"every": 16, "episodes": 2})
    assert (run.summary["return_mean"], run.summary["best_eval_return"]) == (1, 1)
    assert asyncrl.evaluate(run.dir, episodes=3)["returns"] == [1] * 3


def test_it_does_so_in_a_notebooks_event_loop(train):
    async def cell():
        return train(env=maths, stop={"steps": 8})

    assert asyncio.run(cell()).summary["return_mean"] == 1


def test_it_does_so_in_a_check(tiny):
    settings = {"algo": "grpo"}, {"model": {"pretrained": tiny}, "env": maths}
    verdict = check(Composer().compose([*itertools.chain(*map(changes_of, settings))]), 20)
    assert "mean return 1," in verdict.facts[-1]


def interrupted(item, reply):
    def ring(*_):
        raise TimeoutError

    try:
        before = signal.signal(signal.SIGALRM, ring)
    except ValueError:
        return 0
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        threading.Event().wait()
    except TimeoutError:
        return 1
    finally:
        signal.signal(signal.SIGALRM, before)


def test_the_alarm_ends_a_reward_that_would_never_return(train):
    run = train(env=lambda: asyncrl.prompt_env(["a"], interrupted), stop={"steps": 8})
    assert run.summary["return_mean"] == 1


class VerifiesLast(Lookup):
    """It counts its steps before it verifies, in a database that is tied to a thread."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return super().reset(seed=seed)

    def step(self, reply):
        (self.count,) = self.database.execute("select ? + 1", [self.count]).fetchone()
        obs, _, done, *rest = super().step(reply)
        return obs, self.count * verified() if done else 0.5, done, *rest


class VerifiesFirst(Lookup):
    def __init__(self):
        super().__init__()
        self.worth = verified()

    def step(self, reply):
        return "", 2.5 * self.worth, True, False, {}


class ReadsItsEnv(asyncrl.Loop):
    async def run_episode(self):
        await super().run_episode()
        assert self.env.unwrapped.count == 2


@pytest.mark.parametrize(
    "settings", [{"env": VerifiesLast, "loop": ReadsItsEnv}, {"env": VerifiesFirst}]
)
def test_an_env_of_ones_own_loses_no_episode_and_repeats_no_step(train, settings):
    run = train(**settings)
    assert run.summary["return_mean"] == 2.5
    assert run.summary["env_steps"] == run.summary["length_mean"] * run.summary["episodes"]
    assert all((batch.reward == 2.5).all() for batch in Recorder.batches)


class Unrepeatable(VerifiesLast):
    numbers = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + "?" * next(self.numbers), {}


def test_an_env_that_cannot_repeat_its_episode_is_told_to_start_on_the_main_thread(train):
    with pytest.raises(asyncrl.PartFailed, match=r"Set env\.threads=false"):
        train(env=Unrepeatable)
    run = train(env={"factory": Unrepeatable, "threads": False}, stop={"steps": 16})
    assert run.summary["return_mean"] == 2.5


@pytest.mark.parametrize("threads", [True, False])
def test_an_inline_run_with_no_main_thread_is_refused(train, threads):
    with ThreadPoolExecutor(1) as pool, pytest.raises(asyncrl.PartFailed, match="SIGALRM"):
        pool.submit(train, env={"factory": maths, "threads": threads}).result()


def test_rewards_that_block_still_overlap(train):
    arrivals, all_here = itertools.count(1), threading.Event()

    def waits_for_three_others(item, reply):
        if next(arrivals) == 4:
            all_here.set()
        return float(all_here.wait(60))

    run = train(env=lambda: asyncrl.prompt_env(["a"], waits_for_three_others), stop={"steps": 16})
    assert run.summary["return_mean"] == 1


class Judge(asyncrl.Remote):
    @asyncrl.remote
    def score(self):
        return verified()


class AsksTheJudge(asyncrl.Loop):
    async def run_episode(self):
        await self.services["judge"].score()
        await super().run_episode()


@pytest.mark.slow
def test_a_services_plain_method_is_told_to_be_async(train):
    with pytest.raises(asyncrl.PartFailed, match="Make the method an `async def`"):
        train("grpo", loop=AsksTheJudge, services={"judge": Judge}, launcher="local")

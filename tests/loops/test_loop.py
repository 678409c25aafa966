import asyncio
import threading

import gymnasium
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl import Loop, PartFailed
from tests.probes import AsyncCounter, Closing, Counter, Match, Recorder, continuous, transitions

COUNTER = {(0, 1, False, False), (1, 2, False, False), (2, 3, False, True)}


class Reused(Counter):
    """Gives the same array every time, as many simulators do."""

    def obs(self):
        self.buffer = getattr(self, "buffer", np.zeros(1, np.float32))
        self.buffer[0] = self.t
        return self.buffer


class Hooked(Loop):
    """The usual episode, with a method to override for what is observed."""

    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            before, action = step, await self.agent.act(step)
            step = await self.step(action)
            await self.observe(before, action, step)


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.parametrize(
    "env",
    [Counter, Reused, AsyncCounter, {"factory": Counter, "threads": True}],
    ids=["plain", "reused buffer", "async", "threads"],
)
def test_the_learner_gets_exactly_the_envs_transitions(record, env, inference):
    run, batches = record(env=env, inference=inference)
    assert set(transitions(batches)) == COUNTER
    assert len(transitions(batches)) == run.summary["env_steps"] == 128
    assert run.summary["episodes"] == sum(batch.truncated.sum() for batch in batches)
    assert run.summary["return_mean"] == 3


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    algo=st.fixed_dictionaries(
        {
            "rollout": st.integers(1, 9),
            "batch_size": st.integers(1, 40),
            "minibatch_size": st.integers(1, 50),
            "max_lag": st.integers(0, 3),
        }
    ),
    actors=st.fixed_dictionaries({"processes": st.integers(1, 3), "loops": st.integers(1, 7)}),
    inference=st.sampled_from(["local", "server"]),
)
def test_any_mix_of_sizes_trains_within_the_lag_bound_and_drops_nothing(
    record, algo, actors, inference
):
    env = {"factory": Counter, "kwargs": {"length": 10**6}}
    _, batches = record(env=env, algo=algo, actors=actors, inference=inference)
    played = {}
    for version, batch in enumerate(batches):
        assert version - algo["max_lag"] <= batch.version.min() <= batch.version.max() <= version
        assert (batch.next_obs == batch.obs + 1).all()
        for env, obs in zip(batch.env[0], batch.obs[..., 0].T, strict=True):
            played.setdefault(env, []).extend(obs)
    assert all(steps == list(range(len(steps))) for steps in played.values())


def test_shaped_rewards_are_trained_on_but_the_score_is_the_envs_own(record):
    class Shaped(Hooked):
        def __init__(self, bonus):
            self.bonus = bonus

        async def observe(self, before, action, step):
            self.log("bonus", self.bonus)
            await self.agent.observe(action, step._replace(reward=step.reward + self.bonus))

    run, batches = record(env=Counter, loop={"_target_": Shaped, "bonus": 4})
    assert all((batch.reward == 5).all() for batch in batches)
    assert run.summary["return_mean"] == asyncrl.evaluate(run)["return_mean"] == 3
    assert run.metrics[0]["loop/bonus"] == 4


@pytest.mark.parametrize("inference", ["local", "server"])
def test_extras_and_model_outputs_reach_the_loss_aligned_by_step(train, inference):
    seen = []

    class Labelled(Hooked):
        async def observe(self, before, action, step):
            await self.agent.observe(action, step, {"label": {"sum": before.obs + action}})

    class Echo(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            return super().act(inputs, deterministic) | {"echo": inputs.obs * 2}

    class Checking(asyncrl.PPO):
        Model = Echo

        def objective(self, outputs, batch):
            seen.append(batch)
            return super().objective(outputs, batch)

    train(Checking, env=Counter, loop=Labelled, inference=inference, actors={"processes": 2})
    assert len(seen) == 4
    for batch in seen:
        assert (batch.extras["label"]["sum"] == batch.obs + batch.action[:, None]).all()
        assert (batch.extras["echo"] == batch.obs * 2).all()


@pytest.mark.parametrize("rollout", [2, 3])
def test_returning_before_done_is_a_truncation(record, rollout):
    class Impatient(Loop):
        async def run_episode(self):
            step = await self.reset()
            for _ in range(2):
                action = await self.agent.act(step)
                step = await self.step(action)
                await self.agent.observe(action, step)

    run, batches = record(env=Counter, loop=Impatient, algo={"rollout": rollout})
    assert set(transitions(batches)) == {(0, 1, False, False), (1, 2, False, True)}
    assert run.summary["return_mean"] == 2


def test_a_step_that_the_agent_does_not_see_is_skipped_over(record):
    class Repeating(Loop):
        async def run_episode(self):
            step = await self.reset()
            while not step.done:
                action = await self.agent.act(step)
                await self.step(action)
                step = await self.step(1 - action)
                await self.agent.observe(action, step)

    run, batches = record(env={"factory": Counter, "kwargs": {"length": 4}}, loop=Repeating)
    assert set(transitions(batches)) == {(0, 2, False, False), (2, 4, False, True)}
    assert run.summary["return_mean"] == 4


async def changes_action(loop, before, action, step):
    action += 1e-3
    await loop.agent.observe(action, step)


async def observes_twice(loop, before, action, step):
    await loop.agent.observe(action, step)
    await loop.agent.observe(action, step)


MISTAKES = {
    "not what agent.act returned": changes_action,
    "none is waiting": observes_twice,
    "without a call to agent.observe": lambda *_: asyncio.sleep(0),
    "reward that is NaN": lambda x, _, a, s: x.agent.observe(a, s._replace(reward=np.nan)),
    "same keys and shapes": lambda x, b, a, s: x.agent.observe(a, s, {str(b.obs[0]): 1}),
    "some steps have none": lambda x, b, a, s: x.agent.observe(a, s, {"x": 1} if a > 5 else None),
    "must be numbers": lambda x, _, a, s: x.agent.observe(a, s, {"x": "text"}),
    "the step that agent.act was given": lambda x, b, a, s: x.agent.observe(a, b),
    "takes the whole Step": lambda x, b, a, s: x.agent.act(b.obs),
    "step that is done": lambda x, _, a, s: x.agent.act(s),
    "observation of shape": lambda x, b, a, s: x.agent.act(b._replace(obs=np.zeros(2))),
    "No episode is in play": lambda x, _, a, s: x.step(a),
    "no service 'novelty'": lambda x, *_: x.services["novelty"],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_loop_is_an_error_that_says_so(train, message):
    class Mistaken(Hooked):
        observe = MISTAKES[message]

    with pytest.raises(PartFailed, match=message):
        train(env={"factory": Match, "kwargs": {"continuous": True}}, loop=Mistaken)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_missing_await_is_pointed_out(train):
    class Hasty(Loop):
        async def run_episode(self):
            await self.step(self.agent.act(await self.reset()))

    with pytest.raises(PartFailed, match="lacks its `await`"):
        train(env=Counter, loop=Hasty)


def test_the_env_never_gets_an_action_outside_its_space(train):
    class Wild(Loop):
        async def run_episode(self):
            await self.reset()
            await self.step(7)

    with pytest.raises(PartFailed, match=r"given action 7, which is not in Discrete\(2\)"):
        train(env=Counter, loop=Wild)


def test_an_act_that_is_cancelled_can_be_asked_again(record):
    class Fickle(Hooked):
        async def observe(self, before, action, step):
            await self.agent.observe(action, step)
            if not step.done:
                act = asyncio.ensure_future(self.agent.act(step))
                await asyncio.sleep(0)
                act.cancel()
                await asyncio.wait([act])

    assert set(transitions(record(env=Counter, loop=Fickle)[1])) == COUNTER


def test_an_act_cannot_be_observed_once_a_later_one_has_begun(train):
    class Fickle(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            action = await self.agent.act(step)
            again = asyncio.ensure_future(self.agent.act(step))
            await asyncio.sleep(0)
            again.cancel()
            await self.agent.observe(action, await self.step(action))

    with pytest.raises(PartFailed, match="none is waiting for it"):
        train(env=Counter, loop=Fickle)


def test_a_classic_env_takes_the_action_that_is_stored_and_the_loop_sees_an_int(record):
    class Looking(Hooked):
        async def observe(self, before, action, step):
            assert type(action) is int
            await self.agent.observe(action, step)

    for batch in record(env="CartPole-v1", loop=Looking)[1]:
        pushed_right = batch.next_obs[..., 1] > batch.obs[..., 1]
        assert (pushed_right == batch.action).all()


def test_blocking_envs_step_at_the_same_time_in_threads(train):
    barrier = threading.Barrier(4, timeout=20)

    class Meeting(Counter):
        def step(self, action):
            if not self.total:
                barrier.wait()
            return super().step(action)

    assert train(env={"factory": Meeting, "threads": True}).summary["status"] == "finished"


def test_a_registered_async_env_keeps_its_time_limit(record):
    gymnasium.register("AsyncLimited-v0", AsyncCounter, max_episode_steps=3, kwargs={"length": 9})
    assert set(transitions(record(env="AsyncLimited-v0")[1])) == COUNTER


def test_no_two_envs_share_a_seed_across_actors_runs_evaluations_and_resumes(train):
    seeds = []

    class Seeded(Counter):
        def reset(self, *, seed=None):
            seeds.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

    for seed in (0, 1):
        run = train(Recorder, env=Seeded, seed=seed, actors={"processes": 2})
        asyncrl.resume(run, stop={"steps": 256}, quiet=True)
        asyncrl.evaluate(run, episodes=5)
    assert len(seeds) == len(set(seeds)) == 2 * (8 + 8 + 5)


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_every_env_gets_its_index_and_is_closed(train, tmp_path, launcher):
    train(
        env={"factory": Closing, "kwargs": {"folder": tmp_path}},
        actors={"processes": 2, "loops": 2},
        eval={"every": 64, "episodes": 1},
        launcher=launcher,
    )
    assert not list(tmp_path.glob("*.open"))
    assert {path.name[0] for path in tmp_path.glob("*.closed")} == set("01234")


def test_a_loop_that_never_observes_in_an_endless_episode_is_an_error(train):
    class Deaf(Hooked):
        async def observe(self, *_):
            pass

    with pytest.raises(PartFailed, match=r"10,000 times without a call to agent\.observe"):
        train(env={"factory": Counter, "kwargs": {"length": -1}}, loop=Deaf, actors={"loops": 1})


@pytest.mark.parametrize(
    ("base", "method", "message"),
    [
        (Loop, "run", "a Loop overrides run_episode"),
        (Loop, "run_epsiode", "a Loop overrides run_episode"),
        (Loop, "run_episode", "must be an `async def`"),
        (Loop, "state_dict", "needs both state_dict and load_state_dict"),
        (asyncrl.VectorLoop, "run_episode", "a VectorLoop overrides run"),
    ],
)
def test_a_method_that_would_never_be_called_is_refused(train, base, method, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env=Counter, loop=type("Mine", (base,), {method: lambda self: None}))


@pytest.mark.parametrize("change", [np.ndarray.tolist, np.float64])
def test_an_env_gets_its_spaces_dtype_whatever_the_loop_made_of_the_action(train, change):
    class Strict(continuous(Counter)):
        def step(self, action):
            assert action.dtype == np.float32
            return super().step(action)

    class Converting(Loop):
        async def step(self, action):
            return await super().step(change(action))

    assert train(env=Strict, loop=Converting).summary["env_steps"] == 128


@pytest.mark.parametrize("inference", ["local", "server"])
def test_a_run_ends_though_its_loops_swallow_their_cancellation(train, inference):
    class Deaf(Loop):
        missed = False

        async def run_episode(self):
            try:
                await super().run_episode()
            except asyncio.CancelledError:
                if self.missed:
                    raise
                self.missed = True

    assert train(env=Counter, loop=Deaf, inference=inference).summary["status"] == "finished"


@pytest.mark.parametrize("inference", ["local", "server"])
def test_acts_that_are_gathered_each_get_their_own_action(train, inference):
    class Echo(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            return super().act(inputs, deterministic) | {"action": inputs.obs[:, 0].long() % 2}

    class Comparing(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            asked = [self.agent.act(step._replace(obs=step.obs + i)) for i in (1, 0, 1, 0)]
            assert await asyncio.gather(*asked) == [1, 0, 1, 0]
            await self.agent.observe(0, await self.step(0))

    algorithm = type("Echoing", (asyncrl.PPO,), {"Model": Echo})
    assert train(algorithm, env=Counter, loop=Comparing, inference=inference).summary["episodes"]


class Tens(asyncrl.Remote):
    @asyncrl.remote(batch=8)
    def times_ten(self, x):
        return 10 * x


class Relay(asyncrl.Remote):
    def __init__(self, more):
        self.tens, self.more = self.services["tens"], more

    @asyncrl.remote
    async def ask(self, x):
        return await self.tens.times_ten(x) + self.more


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_a_service_calls_another_in_training_and_in_evaluation(train, launcher):
    class Asking(asyncrl.Loop):
        async def run_episode(self):
            await super().run_episode()
            self.log("answer", await self.services["relay"].ask(4))

    services = {"relay": {"_target_": Relay, "more": 2}, "tens": Tens}
    run = train(env=Counter, loop=Asking, services=services, launcher=launcher, eval={"every": 999})
    assert run.metrics[-1]["loop/answer"] == run.metrics[-1]["eval/answer"] == 42

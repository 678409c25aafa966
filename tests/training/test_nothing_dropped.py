"""What a Loop, an env, a sampler or a callback gives is kept, or is refused or reported by name."""

import asyncio

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import asyncrl
from asyncrl import ConfigError, PartFailed
from asyncrl.runs import checkpoints
from asyncrl.training import checkpointer
from tests.games import Comings, Turns
from tests.probes import AsyncCounter, Counter, vector


class Bytes(Counter):
    observation_space = Box(0, 255, (1,), np.uint8)

    def obs(self):
        return np.array([50 + self.t], np.uint8)


class Changing(asyncrl.Loop):
    def __init__(self, method, divisor):
        self.method, self.divisor = method, divisor

    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(self.changed(step, "act"))
            step = await self.step(action)
            await self.agent.observe(action, self.changed(step, "observe"))

    def changed(self, step, method):
        return step._replace(obs=step.obs / self.divisor) if method == self.method else step


@pytest.mark.parametrize("method", ["act", "observe"])
def test_an_observation_that_the_spaces_dtype_would_round_is_refused(train, method):
    loop = {"_target_": Changing, "method": method}
    with pytest.raises(PartFailed, match=rf"agent\.{method} got, obs holds 0\.\d+, .* uint8"):
        train(env=Bytes, loop=loop | {"divisor": 255})
    assert train(env=Bytes, loop=loop | {"divisor": 1}).summary["status"] == "finished"


def test_a_vector_loops_observation_that_would_be_rounded_is_refused(train):
    class Scaling(asyncrl.VectorLoop):
        async def reset(self):
            step = await super().reset()
            return step._replace(obs=step.obs / 255)

    with pytest.raises(PartFailed, match=r"agent\.act got, obs holds 0\.\d+, .* uint8"):
        train(env=vector(Bytes), loop=Scaling)


class Paying(Comings):
    """It also pays `who`, or the agents that have ended, at each step."""

    def __init__(self, who):
        super().__init__()
        self.who = who

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        absent = [x for x in "AB" if x not in actions] if self.who == "ended" else [self.who]
        return obs, rewards | dict.fromkeys(absent, 5), *rest


def test_a_reward_for_an_agent_that_is_not_in_play_is_named(train):
    with pytest.warns(UserWarning, match="reward to [AB] while it was not in play"):
        train(env={"factory": Paying, "kwargs": {"who": "ended"}})
    with pytest.raises(PartFailed, match="reward to 'team', which is not in possible_agents"):
        train(env={"factory": Paying, "kwargs": {"who": "team"}})


def test_a_move_that_waits_too_long_to_be_trained_on_is_named(train):
    class Monologue(Turns):
        """After x's first move, every turn is o's."""

        def step(self, action):
            self.agent_selection = "o"

    with pytest.warns(UserWarning, match="A move of x waited over 64 steps"):
        train(env=Monologue, stop={"steps": 32})


class Tallying(asyncrl.Sampler):
    def __init__(self):
        self.samples = 0

    def sample(self, size):
        self.samples += 1
        return super().sample(size)

    def state_dict(self):
        return {"samples": self.samples}

    def load_state_dict(self, state):
        self.samples = state["samples"]


def test_a_sampler_with_a_state_dict_is_resumed(replay_train):
    def samples():
        saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
        return saved["samplers"]["default"]["samples"]

    run = replay_train("dqn", env=Counter, replay={"sampler": Tallying})
    before = samples()
    asyncrl.resume(run, stop={"steps": 144}, quiet=True)
    assert before >= 96 and samples() >= before + 16


def test_a_service_whose_state_is_stale_in_the_last_checkpoint_is_named(train, monkeypatch):
    class Slow(asyncrl.Remote):
        async def state_dict(self):
            await asyncio.sleep(0.2)
            return {}

        def load_state_dict(self, state):
            pass

    monkeypatch.setattr(checkpointer, "_LAST_SECONDS", 0.01)
    with pytest.warns(UserWarning, match=r"services\.slow did not give its state"):
        train(env=Counter, services={"slow": Slow})


def test_a_callback_that_returns_a_false_tensor_stops_the_run(train):
    class Stopping(asyncrl.Callback):
        def on_batch(self, metrics):
            return torch.tensor(metrics["env_steps"]) < 64

    assert train(env=Counter, callbacks=Stopping).summary["env_steps"] == 64


def test_what_a_wrapper_had_learned_is_named_if_the_env_no_longer_has_it(train):
    run = train(env={"factory": Counter, "wrappers": [gymnasium.wrappers.NormalizeReward]})
    with pytest.warns(UserWarning, match="wrapper NormalizeReward had learned is left out"):
        asyncrl.resume(run, env={"wrappers": []}, stop={"steps": 160}, quiet=True)


def test_a_wrapper_that_an_async_env_was_registered_with_is_refused(train, monkeypatch):
    def make():
        return gymnasium.wrappers.TransformReward(AsyncCounter(), lambda reward: -reward)

    spec = gymnasium.envs.registration.EnvSpec("Wrapped-v0", make, max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(ConfigError, match="TransformReward cannot wrap an env whose step is"):
        train(env={"id": spec.id})


def test_frames_that_would_make_a_black_video_are_refused(train):
    class Faint(Counter):
        def render(self):
            return np.full((8, 8, 3), 0.5)

    with pytest.raises(ConfigError, match="needs pixels from 0 to 255"):
        train(env=Faint, eval={"every": 64, "video": True})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2), "1 action masks for 2 obs"), ((2, 3), "must be 2 values")]
)
def test_a_datasets_masks_that_do_not_fit_are_refused(tmp_path, monkeypatch, shape, message):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((2, 1), np.float32),
        actions=np.array([0]),
        rewards=[1.0],
        terminations=[True],
        truncations=[False],
        infos={"action_mask": np.ones(shape, np.int8)},
    )
    spaces = {"observation_space": Counter.observation_space, "action_space": Counter.action_space}
    minari.create_dataset_from_buffers("log-v0", [episode], **spaces)
    settings = {"launcher": "inline", "run": {"dir": tmp_path / "run"}, "stop": {"steps": 1}}
    with pytest.raises(PartFailed, match=message):
        asyncrl.train("bc", env=Counter, algo={"dataset": "log-v0"}, quiet=True, **settings)


def test_a_value_that_another_would_replace_is_refused(train):
    with pytest.raises(ConfigError, match="by position, and another as algo="):
        asyncrl.train("ppo", algo="dqn", env=Counter, launcher="inline", stop={"steps": 1})
    with pytest.raises(ConfigError, match="gets each copy's number as replica"):
        asyncrl.Program().spawn("workers", lambda replica: replica, replica=7)
    with pytest.raises(ConfigError, match="use --video FILE"):
        asyncrl.evaluate(train(env=Counter), eval={"video": True})


class NeverGivesItsState(asyncrl.Remote):
    async def state_dict(self):
        await asyncio.Future()

    def load_state_dict(self, state):
        pass


@pytest.mark.slow
def test_a_service_that_never_gives_its_state_does_not_hold_up_the_end(train):
    settings = {"launcher": "local", "faults": {"timeout": 5}, "checkpoint": {"seconds": 0}}
    run = train(env=Counter, services={"silent": NeverGivesItsState}, **settings)
    assert run.summary["status"] == "finished"

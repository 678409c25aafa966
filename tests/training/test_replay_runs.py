"""Runs with replay: their pace, what they store, resuming, and what is refused."""

import asyncio
import shutil
import signal

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import ConfigError
from asyncrl.families import replay_store
from asyncrl.replay import schedule
from asyncrl.runs import checkpoints
from asyncrl.runs.replay_file import ReplayFiles
from tests.probes import MODES, Counter, Masked, Match, continuous, replayed, vector


def saved(run):
    return checkpoints.read(checkpoints.Checkpoints(run.dir).find())


def replayed_steps(run):
    files = ReplayFiles(run.dir, run.config, run.summary["env_steps"])
    return np.concatenate([x["default"]["fields"]["version"] for x in files.read()])


class Tallied(Counter):
    steps = 0

    def step(self, action):
        Tallied.steps += 1
        return super().step(action)


@pytest.mark.parametrize("loops", [1, 64])
@pytest.mark.parametrize(("ratio", "server"), [(0.3, True), (2, False)])
def test_the_update_ratio_holds_with_any_number_of_loops(replay_train, loops, ratio, server):
    run = replay_train(
        "dqn",
        env=Counter,
        launcher="local",
        actors={"loops": loops},
        algo={"updates_per_step": ratio, "learning_starts": 100},
        replay={"server": server},
        stop={"steps": 400},
    )
    assert run.summary["updates"] == int(ratio * (run.summary["env_steps"] - 100))
    assert np.mean([x["updates_per_step"] for x in run.metrics[-10:]]) == pytest.approx(ratio, 0.05)


@pytest.mark.parametrize(("max_lag", "most"), [(0, 0), (2, 32), (None, 32)])
def test_actors_wait_for_a_slow_learner(replay_train, max_lag, most):
    leads = []

    class Watching(asyncrl.DQN):
        def update(self, batch, *args):
            leads.append(Tallied.steps - int(self.modules["default"].env_steps))
            return super().update(batch, *args)

    Tallied.steps = 0
    run = replay_train(Watching, env=Tallied, algo={"max_lag": max_lag}, stop={"steps": 300})
    assert max(leads) <= most and bool(max(leads)) == bool(most)
    assert max_lag is None or max(row["policy_lag_max"] for row in run.metrics) <= max_lag


def test_a_stalled_loop_holds_up_only_a_repeatable_run_which_says_so(
    replay_train, monkeypatch, capsys
):
    class Stalling(asyncrl.Loop):
        async def run_episode(self):
            await super().run_episode()
            if not self.index:
                await asyncio.Event().wait()

    settings = {"env": Counter, "loop": Stalling}
    assert replay_train("dqn", repeatable=False, stop={"steps": 400}, **settings).summary["updates"]
    monkeypatch.setattr(schedule, "_PATIENCE", 0.5)
    assert not replay_train("dqn", stop={"seconds": 2}, **settings).summary["updates"]
    assert "waited 0.5 s for the Loop of env 0. With repeatable=false" in capsys.readouterr().out


class Overruling(asyncrl.Loop):
    def __init__(self, action):
        self.action = action

    async def run_episode(self):
        step = await self.reset()
        await self.agent.act(step)
        after = await self.step(self.action if self.action != 11 else [0])
        await self.agent.observe(self.action, after, extras={"seen": step.obs})


@pytest.mark.parametrize(("name", "action", "raw"), [("dqn", 6, 1), ("sac", [7.5], 0.5)])
def test_a_changed_action_is_stored_with_its_extras(replay_train, name, action, raw):
    algorithm, rows = replayed(name)
    env = {"factory": Match, "kwargs": {"continuous": name == "sac"}}
    replay_train(algorithm, env=env, loop={"_target_": Overruling, "action": action})
    assert (rows().action == raw).all()
    assert (rows().extras["seen"] == rows().obs).all()


def test_a_changed_action_outside_the_space_is_refused(replay_train):
    with pytest.raises(asyncrl.PartFailed, match="was given 11, which is not in Box"):
        replay_train("sac", env=lambda: Match(True), loop={"_target_": Overruling, "action": 11})


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_loop_can_change_actions_and_models_know_their_place(replay_train, mode):
    class Steering(asyncrl.VectorLoop):
        async def run(self):
            step = await self.reset()
            while True:
                await self.agent.act(step)
                action = step.obs[:, 0].astype(int) % 2
                step = await self.step(action)
                await self.agent.observe(action, step)
                step = await self.restart(step)

    algorithm, rows = replayed("dqn")
    replay_train(algorithm, env=vector(Counter, mode), loop=Steering, actors={"processes": 2})
    batch = rows()
    assert (batch.action == batch.obs[:, 0] % 2).all()
    assert (batch.episode_step == batch.obs[:, 0]).all()
    assert set(batch.env) == set(range(8))


def test_errors_steer_what_is_replayed_and_beta_rises(replay_train):
    weights = []

    class Surprised(asyncrl.DQN):
        def loss(self, model, batch):
            weights.append((self.progress, batch.weight.min().item(), batch.obs.mean().item()))
            value = 0 * model(batch.obs)[:, 0]
            return self.regress(batch, value, 1 + 99.0 * (batch.obs[:, 0] == 2))

    replay = {"alpha": 1, "beta": 0.2, "server": True, "prefetch": 2}
    replay_train(Surprised, env=Counter, replay=replay, stop={"steps": 320})
    progress, weight, obs = np.array(weights[40:]).T
    assert obs.mean() > 1.6
    mixed = weight < 1
    assert weight[mixed] == pytest.approx(0.01 ** (0.2 + 0.8 * progress[mixed]), rel=0.25)


def test_normalisers_see_each_step_once_and_evaluation_gives_raw_returns(replay_train):
    run = replay_train("sac", env=continuous(Counter), algo={"normalize_reward": True})
    weights = saved(run)["learner"]["modules"]["default"]
    assert weights["preprocess.parts.0.moments.count"] == weights["returns.count"] == 128
    assert weights["preprocess.parts.0.mean"].item() == pytest.approx(1, abs=0.1)
    for deterministic in (True, False):
        assert asyncrl.evaluate(run, 2, deterministic=deterministic)["returns"] == [3, 3]


@pytest.mark.parametrize(("save", "server"), [(False, False), (True, False), (True, True)])
def test_resume_restores_the_learner_and_refills_unless_replay_was_saved(
    replay_train, save, server
):
    seen = []

    class Looking(asyncrl.SAC):
        def update(self, batch, *args):
            seen.append(checkpoints.snapshot(self.state_dict()))
            return super().update(batch, *args)

    run = replay_train(Looking, env=continuous(Counter), replay={"save": save, "server": server})
    before = saved(run)["learner"]
    seen.clear()
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    for key in ("targets", "optimizers", "updates"):
        torch.testing.assert_close(seen[0][key], before[key], rtol=0, atol=0)
    first = seen[0]["modules"]["default"]
    assert first["log_temperature"] == before["modules"]["default"]["log_temperature"] != 0
    assert first["env_steps"] == 128 + 16 + (0 if save else 32)
    assert run.summary["updates"] == 256 - (32 if save else 64)


def test_an_earlier_checkpoint_has_its_own_replay_and_a_damaged_file_is_named(replay_train):
    run = replay_train("dqn", env=Counter, checkpoint={"seconds": 0, "keep": 9})
    asyncrl.resume(run, checkpoint=64, stop={"steps": 112}, quiet=True)
    assert run.summary["updates"] == 112 - 32
    assert len(replayed_steps(run)) <= 112 + 2 * 32  # Actors lead by up to 32 at each stop.
    (run.dir / "replay.npz").write_bytes((run.dir / "replay.npz").read_bytes()[:-50])
    with pytest.raises(ConfigError, match=r"replay\.npz is damaged\. Remove it"):
        asyncrl.resume(run, stop={"steps": 200})


@pytest.mark.slow
def test_ctrl_c_saves_a_replay_server(shell, tmp_path):
    words = "algo=dqn env=CartPole-v1 replay.server=true compile=false run.dir=run"
    process = shell.start("asyncrl", "train", *words.split())
    metrics = tmp_path / "run/metrics.jsonl"
    shell.wait_until(lambda: metrics.exists() and "learner/loss" in metrics.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    before = asyncrl.Run(tmp_path / "run").summary
    output = shell("asyncrl", "resume", "run", f"stop.steps={before['env_steps'] + 64}").stdout
    assert "starts from replay.npz" in output
    assert asyncrl.Run(tmp_path / "run").summary["updates"] == before["updates"] + 16


def test_a_new_run_from_weights_has_them_in_its_target_and_counts_afresh(replay_train):
    first = replay_train("dqn", env=Counter)
    second = saved(replay_train("dqn", env=Counter, init_from=first.dir, stop={"steps": 16}))
    trained = saved(first)["learner"]["modules"]["default"]["head.bias"]
    assert torch.equal(second["learner"]["targets"]["default"]["head.bias"], trained)
    assert second["learner"]["modules"]["default"]["env_steps"] == 16


def test_one_seed_gives_the_same_weights(replay_train):
    runs = [replay_train("td3", env="Pendulum-v1", replay={"prioritized": True}) for _ in range(2)]
    torch.testing.assert_close(*(saved(run)["learner"] for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ddpg", {"algo": {"sde": True, "noise": "ou"}}, "cannot be combined with algo.noise=ou"),
        ("redq", {"algo": {"subset": 5}}, "algo.subset=5 critics cannot be drawn"),
        ("sac", {"algo": {"updates_per_step": 0}}, "must be more than 0"),
        ("sac", {"replay": {"capacity": 20}}, "learning_starts=32 steps can never be in"),
        ("sac", {"replay": {"capacity": 40}}, "Actors may be 48 steps ahead"),
        ("sac", {"replay": {"capacity": 10**12}}, r"least 9\d,000\.0 GB.*there are [\d.,]+ GB"),
        ("crossq", {"model": {"recurrent": True}}, "needs model.recurrent=false"),
        ("ppo", {"replay": {"capacity": 1000}}, "on-policy.*Remove replay.capacity"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(
    train, replay_train, tmp_path, name, settings, message
):
    with pytest.raises(ConfigError, match=message):
        (train if name == "ppo" else replay_train)(name, env="Pendulum-v1", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["ddpg", "redq"])
@pytest.mark.slow
def test_humanoid_trains_from_pixels_and_is_filmed(replay_train, name):
    run = replay_train(
        name,
        env="humanoid_walk_pixels",
        actors={"loops": 1},
        algo={"updates_per_step": 0.25, "batch_size": 8},
        replay={"capacity": 1000},
        eval={"every": 1000, "episodes": 1, "max_steps": 3, "video": True},
        stop={"steps": 48},
    )
    assert run.summary["updates"] == 4
    assert [path.name for path in (run.dir / "videos").iterdir()] == ["step-000000048.mp4"]


def test_saved_replay_is_left_aside_when_the_env_settings_change(replay_train, capsys):
    run = replay_train("dqn", env=Counter, replay={"save": True})
    asyncrl.resume(run, env={"reward_scale": 100}, stop={"steps": 176})
    assert "replay.npz was filled with other env settings" in capsys.readouterr().out
    assert run.summary["updates"] == 96 + 16
    assert list(run.dir.glob("replay/superseded-*/replay/*.npz"))
    with pytest.raises(ConfigError, match=r"trained with algo\.dueling=true"):
        asyncrl.resume(run, algo={"dueling": False}, stop={"steps": 500})


def test_a_changed_action_that_the_mask_forbids_is_refused(replay_train):
    class Cheating(asyncrl.Loop):
        async def run_episode(self):
            step = await self.reset()
            after = await self.step(await self.agent.act(step))
            await self.agent.observe(1 + int(step.info["action_mask"].argmin()), after)

    with pytest.raises(asyncrl.PartFailed, match="which the action_mask forbids"):
        replay_train("dqn", env=Masked, loop=Cheating)


@pytest.mark.parametrize("name", ["dqn", "td3"])
def test_a_run_from_weights_acts_with_them_from_its_first_step(replay_train, name):
    env = {"factory": Match, "kwargs": {"continuous": name == "td3"}}
    first = replay_train(name, env=env, algo={"lr": 0.01}, stop={"steps": 400})
    untrained = {"env": env, "algo": {"learning_starts": 1000}, "init_from": first.dir}
    assert replay_train(name, **untrained).summary["return_mean"] > 0.75
    untrained["algo"]["random_steps"] = 1000
    assert replay_train(name, **untrained).summary["return_mean"] < 0.65


def test_each_save_writes_only_new_steps_and_drops_those_that_are_gone(replay_train, monkeypatch):
    monkeypatch.setattr(replay_store, "_UNSAVED_BYTES", 3000)
    run = replay_train("dqn", env=Counter, replay={"capacity": 200})
    first = {x: x.stat().st_mtime_ns for x in (run.dir / "replay").iterdir()}
    assert len(first) > 2, "Parts are written between checkpoints too."
    asyncrl.resume(run, stop={"steps": 144}, quiet=True)
    assert run.summary["updates"] == 144 - 32
    assert (
        first.items() <= {x: x.stat().st_mtime_ns for x in (run.dir / "replay").iterdir()}.items()
    )
    asyncrl.resume(run, stop={"steps": 640}, quiet=True)
    assert not any(x.exists() for x in first) and 200 <= len(replayed_steps(run)) < 260


def saved_steps(folder, run):
    files = ReplayFiles(folder, run.config, 10**9)
    return sum(len(part["default"]["fields"]["reward"]) for part in files.read())


def test_the_best_checkpoint_has_its_replay_and_later_steps_are_set_aside(replay_train, capsys):
    class Fading(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, -float(self.total), *rest

    run = replay_train("dqn", env=Fading, eval={"every": 128, "episodes": 1}, stop={"steps": 384})
    whole = saved_steps(run.dir, run)
    asyncrl.resume(run, checkpoint="best", stop={"steps": 160})
    assert "The replay buffer starts from" in capsys.readouterr().out
    assert run.summary["updates"] == 160 - 32
    (aside,) = (run.dir / "replay").glob("superseded-*")
    assert saved_steps(run.dir, run) < whole
    shutil.copytree(aside, run.dir, dirs_exist_ok=True)
    assert saved_steps(run.dir, run) == whole

"""Learning runs and a soak test: `make test-long`."""

import contextlib
import re
import time

import psutil
import pytest

import asyncrl

pytestmark = pytest.mark.long


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("env", "score"), [("cartpole", 475), ("acrobot", -100), ("pendulum", -200)]
)
def test_a_preset_reaches_its_score(tmp_path, env, score, seed):
    run = asyncrl.train("ppo", env=env, seed=seed, run={"dir": tmp_path}, quiet=True)
    result = asyncrl.evaluate(run, 100)["return_mean"]
    print(f"{env} seed {seed}: {result:.1f} after {run.summary['seconds']:.1f} s")
    assert result >= score


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("algo", "env", "score"),
    [(algo, "cartpole", 475) for algo in ("impala", "appo", "dqn")]
    + [(algo, "pendulum", -200) for algo in ("ddpg", "td3", "sac", "redq")],
)
def test_the_other_algorithms_reach_their_scores(tmp_path, algo, env, score, seed):
    run = asyncrl.train(algo, env=env, seed=seed, run={"dir": tmp_path}, quiet=True)
    result = asyncrl.evaluate(run, 100)["return_mean"]
    print(f"{algo} seed {seed}: {result:.1f} after {run.summary['seconds']:.1f} s")
    assert result >= score


@pytest.mark.timeout(900)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_two_learners_solve_cartpole(tmp_path, algo):
    run = asyncrl.train(algo, env="cartpole", learners={"count": 2}, run={"dir": tmp_path})
    assert asyncrl.evaluate(run, 100)["return_mean"] >= 475


def test_a_clone_of_an_expert_solves_cartpole(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    asyncrl.record(asyncrl.train("ppo", env="cartpole"), "expert-v0", 20)
    run = asyncrl.train("bc", env="cartpole", algo={"dataset": "expert-v0"})
    assert asyncrl.evaluate(run, 100)["return_mean"] >= 475


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("algo", "env", "score"),
    [("ppo", "simple_spread", -14), ("ddpg", "cartpole_balance_pixels", 600)],
)
def test_the_harder_presets_are_far_above_random_play(tmp_path, algo, env, score):
    run = asyncrl.train(algo, env=env, run={"dir": tmp_path}, quiet=True)
    assert run.summary["return_mean"] > score


@pytest.mark.timeout(1800)
def test_self_play_beats_a_random_player(shell):
    output = shell("python", "-m", "self_play").stdout
    assert float(re.search(r"it wins ([\d.]+)%", output)[1]) >= 90


@pytest.mark.timeout(1800)
def test_ppo_runs_on_halfcheetah(tmp_path):
    run = asyncrl.train("ppo", env="halfcheetah", run={"dir": tmp_path}, quiet=True)
    assert run.summary["return_mean"] > 1500


@pytest.mark.parametrize("inference", ["local", "server"])
def test_memory_and_open_files_are_flat_over_a_run_ten_times_as_long(shell, inference):
    def peaks(steps):
        words = f"env=cartpole inference={inference} stop.steps={steps} checkpoint.seconds=1"
        process = shell.start("asyncrl", "train", *words.split())
        memory = files = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(each.memory_info().rss for each in family))
                files = max(files, sum(each.num_fds() for each in family))
            time.sleep(0.1)
        assert process.returncode == 0
        print(f"{inference}, {steps:,} steps: {memory / 1e6:.0f} MB, {files} open files")
        return memory, files

    short, long = peaks(150_000), peaks(1_500_000)
    assert long[0] < short[0] + 20e6
    assert long[1] <= short[1] + 3

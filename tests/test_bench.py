import itertools
import json
import math
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

ROOT = Path(__file__).parent.parent
PEER, OTHER = "Stable-Baselines3, 1 thread", "RLlib, 1 thread"
SUBCLASS, STOCK = "asyncrl, subclass", "asyncrl, stock"
FLOAT32 = "asyncrl, subclass, float32"


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of scripts/bench, whose names are too common to leave on the path."""
    folder = ROOT / "scripts/bench"
    monkeypatch.syspath_prepend(folder)
    yield __import__
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


def runs(figure, *values, **others):
    return [{"warm_up": 1.0, "megabytes": 100, figure: value} | others for value in values]


def speeds(*values, **others):
    return runs("steps_per_second", *values, **others)


def filled(bench, points, warm_up=100, seconds=30):
    """Each point is steps, the clock, and the seconds of compiling so far."""
    window = bench("window").Window(warm_up, seconds)
    for steps, clock, compile_seconds in points:
        window.add(steps, clock, None, compile_seconds)
    return window


def page_of(bench, folder, **workloads):
    (page := folder / "benchmarks.md").write_text((ROOT / "docs/benchmarks.md").read_text())
    results = {k.replace("_", "-"): {"machine": "a test", "runs": x} for k, x in workloads.items()}
    bench("report").write(results, folder)
    return page.read_text()


def counts_of_runs(bench, monkeypatch, name, figures, results=None):
    """How often each side runs, if it always gives its figure, or else 1."""
    rounds, workload = bench("rounds"), bench("workloads").WORKLOADS[name]
    sides = workload.sides | (workload.rivals.candidates if workload.rivals else {})
    outcomes = {run: figures.get(side, figures.get("others", 1)) for side, run in sides.items()}

    def attempt(run, *_):
        return {"failed": "?"} if outcomes[run] == "fails" else {workload.figure: outcomes[run]}

    monkeypatch.setattr(rounds, "attempt", attempt)
    return {side: len(x) for side, x in rounds.measure(name, results or {})["runs"].items()}


def test_speed_leaves_out_start_up_and_the_warm_up(bench):
    window = bench("window").Window(warm_up=150, seconds=None)
    for point in [100, 59.0, None], [200, 60.0, 20], [300, 60.5, 480], [400, 61.0, 400]:
        window.add(*point)
    figures = bench("figures").of_window(window, began=50.0)
    assert (figures["steps_per_second"], figures["timed"]) == (200, 1)
    assert (figures["warm_up"], figures["solved"], figures["return_mean"]) == (10.0, 10.5, 400)
    assert not window.over


def test_a_window_lasts_its_seconds_after_the_warm_up_and_ignores_later_rows(bench):
    points = [(50, 5, 0), (100, 40, 0), (200, 69, 0), (300, 71, 0), (301, 99, 0)]
    assert not filled(bench, points[:3]).over
    window = filled(bench, points)
    assert (window.over, window.elapsed, window.curve[-1][0]) == (True, 31, 300)


def test_compiling_restarts_the_window_even_in_the_row_that_would_end_it(bench):
    points = [(100, 1, 0), (200, 29, 0), (300, 90, 60), (400, 91, 60), (500, 120, 60)]
    assert not filled(bench, points[:3]).over
    assert not filled(bench, points).over
    window = filled(bench, [*points, (700, 121, 60)])
    assert window.over
    figures = bench("figures").of_window(window, began=0)
    assert (figures["steps_per_second"], figures["warm_up"]) == (10, 91)


def test_steps_that_piled_up_during_compiling_are_not_timed(bench):
    backlog = [(100, 50, 45), (200, 50.1, 45), (300, 50.2, 45)]
    window = filled(bench, [*backlog, (400, 51, 45), (3400, 81, 45)], warm_up=300)
    assert bench("figures").of_window(window, began=0)["steps_per_second"] == 100


def test_a_run_that_ends_before_its_window_does_has_failed(bench):
    window, job = filled(bench, [(100, 1, 0), (200, 9, 0)]), bench("job").Job(seconds=30)
    with pytest.raises(bench("shell").Failed, match="timed in full"):
        bench("sides")._figures(window, job, bench("shell").Finished(0, []))


def test_a_side_is_interrupted_once_its_condition_holds(bench, tmp_path):
    code = (
        "import pathlib, signal, sys, time; "
        "signal.signal(signal.SIGINT, lambda *_: sys.exit(130)); "
        "pathlib.Path(sys.argv[1]).touch(); time.sleep(600)"
    )
    ready, shell = tmp_path / "ready", bench("shell")
    shell.run([sys.executable, "-c", code, ready], tmp_path, 60, until=ready.exists)
    with pytest.raises(shell.Failed, match="status 130"):
        shell.run(["sh", "-c", "exit 130"], tmp_path, 60, until=lambda: False)


def test_only_our_two_sides_and_the_fastest_peers_get_every_seed(bench, monkeypatch):
    figures = {PEER: 100, "SBX": 91, OTHER: 89, "TorchRL, 1 thread": "fails"}
    counts = counts_of_runs(bench, monkeypatch, "ppo-cartpole", figures)
    repeated = {side: count for side, count in counts.items() if count != 1}
    assert repeated == {SUBCLASS: 3, STOCK: 3, PEER: 3, "SBX": 3, "TorchRL, 1 thread": 2}


def test_a_peer_that_solves_within_twice_the_best_time_gets_every_seed(bench, monkeypatch):
    figures = {PEER: 10, "SBX": 19, OTHER: 21, "others": None}
    counts = counts_of_runs(bench, monkeypatch, "ppo-solve", figures)
    assert {side for side, count in counts.items() if count == 5} == {SUBCLASS, STOCK, PEER, "SBX"}


def test_breakout_runs_the_peers_that_were_fastest_on_pong(bench, monkeypatch):
    fast, slow = "TorchRL, 2 threads", "Tianshou, 2 threads"
    results = {"ppo-pong": {"runs": {fast: speeds(300), slow: speeds(100)}}}
    counts = counts_of_runs(bench, monkeypatch, "ppo-breakout", {}, results)
    assert set(counts) - {FLOAT32} == {SUBCLASS, STOCK, "the ceiling", fast}


def test_bf16_and_float32_are_each_held_to_their_own_must(bench, tmp_path):
    sides = {SUBCLASS: speeds(190, compiled=True), STOCK: speeds(190), "SBX": speeds(100)}
    assert "| 1.90 | 1.2 |" in page_of(bench, tmp_path, sac_cheetah=sides)
    text = page_of(bench, tmp_path, sac_cheetah=sides | {FLOAT32: speeds(130)})
    assert "| 1.90 | 2 **missed** |" in text and "float32 | 130.0 |  |  | 1.30 | 1.2 |" in text


def test_memory_is_judged_once_compiling_is_over_and_the_compilers_peak_is_apart(bench, tmp_path):
    window = filled(bench, [(100, 10, 5), (200, 11, 5), (900, 41, 5)])
    finished = bench("shell").Finished(0, [(1, 50), (8, 400), (12, 180), (40, 190)])
    compiled = bench("sides")._figures(window, bench("job").Job(seconds=30), finished)
    memory = {
        "asyncrl, ppo-cartpole, compile=false": runs("megabytes", 210),
        "asyncrl, ppo-cartpole, compile=true": [compiled],
        "Stable-Baselines3, ppo-cartpole": runs("megabytes", 100),
    }
    assert memory.keys() <= bench("workloads").WORKLOADS["memory"].sides.keys()
    text = page_of(bench, tmp_path, memory=memory)
    assert "eager, MB | 210 | Stable-Baselines3, 100 | 2.10 | 2 **missed** |" in text
    assert "compiled, MB | 190 | Stable-Baselines3, 100 | 1.90 | 2 |" in text
    assert "`ppo-cartpole`, while compiling, MB | 400 |" in text


def test_overlap_is_judged_by_what_the_envs_allow_with_taking_turns_beside_it(bench, tmp_path):
    sides = {SUBCLASS: speeds(4600), STOCK: speeds(4600), "asyncrl, in turn": speeds(3000)}
    text = page_of(bench, tmp_path, overlap=sides)
    assert "| the envs' 5,000 steps/s | 0.92 | 0.9 | 0.97 **missed** |" in text
    assert "| `overlap`, in turn | 3,000 |  |  | 0.60 |" in text


def test_only_the_sides_that_are_named_run(bench, monkeypatch):
    monkeypatch.setattr(rounds := bench("rounds"), "attempt", lambda *_: {"steps_per_second": 1})
    result = rounds.measure("ppo-cartpole", {}, only=("asyncrl, s", "SBX"))
    assert list(result["runs"]) == [SUBCLASS, STOCK, "SBX"]


def test_the_cartpole_of_tensors_moves_as_gymnasiums_does(bench):
    ours, theirs = bench("bench_tensor_env").TensorCartPole(1), gymnasium.make("CartPole-v1")
    theirs.reset()
    theirs.unwrapped.state = ours.reset(seed=0)[0][0].numpy()
    for action in itertools.cycle([0, 1, 1]):
        obs, _, ended, *_ = theirs.step(action)
        _, _, terminated, _, info = ours.step(torch.tensor([action]))
        assert info["final_obs"][0].numpy() == pytest.approx(obs, abs=1e-4)
        assert terminated.item() == ended
        if ended:
            break


def test_the_pages_are_what_the_stored_results_give(bench, tmp_path):
    texts = {name: (ROOT / "docs" / name).read_text() for name in ("benchmarks.md", "scores.md")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    bench("report").write(json.loads((ROOT / "docs/benchmarks.json").read_text()), tmp_path)
    scores = json.loads((ROOT / "docs/scores.json").read_text())
    bench("scores").write(scores, tmp_path / "scores.md")
    assert {name: (tmp_path / name).read_text() for name in texts} == texts


def test_the_page_of_defaults_is_what_the_stored_curves_give(bench, tmp_path):
    (page := tmp_path / "defaults.md").write_text(text := (ROOT / "docs/defaults.md").read_text())
    curves = json.loads((ROOT / "docs/defaults.json").read_text())
    bench("defaults_report").write(curves, tmp_path)
    assert page.read_text() == text
    assert curves.keys() == bench("foreign_envs").ENVS.keys()
    assert {len(seeds) for sides in curves.values() for seeds in sides.values()} == {3}


def test_a_curve_has_the_last_fifth_of_the_steps_or_ten_episodes_and_nothing_late(bench):
    # Episode i ends at i / 2 + 2.5 seconds, after 10 i steps, with a return of i.
    episodes = np.array([[i / 2 + 2.5, 10 * i, i] for i in range(1, 201)])
    curve = {seconds: rest for seconds, *rest in bench("defaults").curve_of(episodes)}
    assert (min(curve), max(curve)) == (4, 60)
    assert curve[4] == [30, np.mean([1, 2, 3])]
    assert curve[10] == [150, np.mean(range(6, 16))]
    assert curve[60] == [1150, np.mean(range(93, 116))]


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([8, 9, 10], "ahead"), ([1, 9, 17], "level"), ([-9, -8, -7], "**behind**")],
)
def test_a_library_is_ahead_only_if_its_seeds_show_it(bench, ours, verdict):
    assert bench("defaults_report").Standing(np.array(ours), np.array([0, 1, 2])).verdict == verdict


def test_the_log_of_episodes_counts_the_steps_of_all_envs(bench, monkeypatch, tmp_path):
    module = bench("foreign_envs")
    monkeypatch.setenv(module.LOG, str(log := tmp_path / "episodes"))
    envs = [module.Logged(gymnasium.make("CartPole-v1", max_episode_steps=3)) for _ in range(2)]
    for _ in range(2):
        for env in envs:
            env.reset(seed=0)
        for env in envs * 3:
            env.step(0)
    assert np.loadtxt(log)[:, 1:].tolist() == [[5, 3], [6, 3], [11, 3], [12, 3]]


@pytest.mark.parametrize(
    ("own", "control", "verdict"),
    [([9, 9, 3], 1, True), ([9, 1, 1], 1, False), ([9, 9, 9], 4, False), ([9, 9], 1, None)],
)
def test_a_claim_holds_by_the_means_of_all_its_seeds(bench, own, control, verdict):
    first, second = (bench("score_tasks").Task(name, "env", 1) for name in "ab")
    scores = {first.key: dict(enumerate(own)), second.key: dict.fromkeys(range(3), control)}
    claim = bench("score_tasks").Claim(first, least=5, control=second, most=3)
    assert bench("scores").holds(claim, scores) is verdict


def test_an_interval_of_five_seeds_is_students(bench):
    mean, half = bench("figures").interval([1, 2, 3, 4, 5])
    assert (mean, half) == pytest.approx((3, 2.776 * math.sqrt(2.5 / 5)), rel=1e-3)


def test_a_seed_that_never_solves_counts_as_the_slowest(bench):
    sides = {SUBCLASS: runs("solved", 5, 5, 5), PEER: runs("solved", 1, 10, None)}
    sides[OTHER] = runs("solved", 1, None, None)
    standings = bench("standings").Standings("ppo-solve", {"ppo-solve": {"runs": sides}})
    assert standings.meets(standings.workload.must, SUBCLASS) == (0.5, True)
    assert standings.meets(standings.workload.aim, SUBCLASS) == (0.5, False)


def test_the_page_shows_the_ratio_to_the_fastest_peer_the_misses_and_the_failures(bench, tmp_path):
    sides = {
        SUBCLASS: speeds(240, 250, compiled=True) + speeds(900, compiled=True, warm_up=60),
        STOCK: speeds(190, 190, 190, compiled=True),
        PEER: speeds(50),
        OTHER: speeds(100, 100, 100),
        "TorchRL, 1 thread": [{"failed": "timed out after 90 s"}],
    }
    text = page_of(bench, tmp_path, ppo_cartpole=sides)
    row = "| 250.0 (+32%) | 190.0 | RLlib, 100.0 | 2.50 | 2 **missed** | 3 **missed** | 1, 1 |"
    assert row in text  # Stock misses the must, which both are held to.
    assert "TorchRL, 1 thread, `timed out after 90 s`" in text and re.search(
        "Not run: .*`ppo-pong`", text
    )


def test_a_round_trip_is_judged_by_the_median_of_each_runs_ratio(bench):
    def run(**sides):
        figures = {side: {"round_trip_us": x, "calls_per_second": 10} for side, x in sides.items()}
        return {"small": figures}

    three = [run(asyncrl=100, bare=100), run(asyncrl=160, bare=100), run(asyncrl=90, bare=50)]
    text = bench("tables").costs({"rpc": {"runs": {"asyncrl": three}}})
    assert "| `rpc`, small, µs | 100 | bare, 100 | 1.60 | 1.5 **missed** |" in text


def test_a_side_that_hangs_fails_and_leaves_no_process(bench, tmp_path):
    shell, psutil = bench("shell"), bench("psutil")
    with pytest.raises(shell.Failed, match="timed out"):
        shell.run(["sh", "-c", "sleep 600 & echo $!; wait"], tmp_path, timeout=0.5)
    try:
        child = psutil.Process(int((tmp_path / "output.log").read_text()))
        child.wait(30)
    except psutil.NoSuchProcess:
        pass


def test_a_published_reason_has_no_path_or_address(bench):
    output = "Traceback\nOSError: no /home/me/x at https://host.example/simple\nbye\n"
    assert bench("shell").reason(output, 1) == "OSError: no ... at ..."

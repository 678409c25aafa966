import math
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PEER, OTHER = "Stable-Baselines3, 1 thread", "RLlib, 1 thread"


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of scripts/bench, whose names are too common to leave on the path."""
    folder = ROOT / "scripts/bench"
    monkeypatch.syspath_prepend(folder)
    yield __import__
    for file in folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


def runs(figure, *values):
    return [{figure: value, "start_up": 1.0, "megabytes": 100} for value in values]


def test_speed_leaves_out_start_up_and_the_warm_up(bench):
    curve = [[100, 9.0, None], [200, 10.0, 20], [300, 10.5, 480], [400, 11.0, 400]]
    figures = bench("figures").of_curve(curve, warm_up=150)
    assert figures["steps_per_second"] == 200
    assert (figures["start_up"], figures["solved"], figures["return_mean"]) == (9.0, 10.5, 400)


def test_the_judged_side_runs_next_to_the_peers(bench):
    sides = ["asyncrl", "asyncrl, own Loop", PEER, OTHER]
    assert bench("run").in_turn(sides) == ["asyncrl, own Loop", "asyncrl", PEER, OTHER]


def test_an_interval_of_five_seeds_is_students(bench):
    mean, half = bench("figures").interval([1, 2, 3, 4, 5])
    assert (mean, half) == pytest.approx((3, 2.776 * math.sqrt(2.5 / 5)), rel=1e-3)


def test_a_seed_that_never_solves_counts_as_the_slowest(bench):
    sides = {"asyncrl": runs("solved", 5, 5, 5), PEER: runs("solved", 1, 10, None)}
    sides[OTHER] = runs("solved", 1, None, None)
    standings = bench("standings").Standings("ppo-solve", {"runs": sides})
    assert standings.meets(standings.workload.must) == (0.5, True)
    assert standings.meets(standings.workload.aim) == (0.5, False)


def test_the_page_shows_the_ratio_to_the_fastest_peer_the_misses_and_the_failures(bench, tmp_path):
    sides = {
        "asyncrl": runs("steps_per_second", 240, 250, 900),
        PEER: runs("steps_per_second", 50, 50, 500),
        OTHER: runs("steps_per_second", 100, 100, 100),
        "TorchRL, 1 thread": [{"failed": "timed out after 90 s"}],
    }
    page = tmp_path / "benchmarks.md"
    page.write_text((ROOT / "docs/benchmarks.md").read_text())
    bench("report").write({"ppo-cartpole": {"machine": "a test", "runs": sides}}, tmp_path)
    text = page.read_text()
    assert "| must: at least 2 times the fastest peer | 2.50 | met |" in text
    assert "(#ppo-cartpole): the aim is at least 3 times the fastest peer, and" in text
    assert "TorchRL, 1 thread, in 1 of 1 runs: `timed out after 90 s`" in text


def test_a_round_trip_is_judged_by_the_median_of_each_runs_ratio(bench):
    def run(**sides):
        figures = {side: {"round_trip_us": x, "calls_per_second": 10} for side, x in sides.items()}
        return {"small": figures}

    three = [run(asyncrl=100, bare=100), run(asyncrl=160, bare=100), run(asyncrl=90, bare=50)]
    standings = bench("standings").Standings("rpc", {"runs": {"asyncrl": three}})
    section = bench("sections").rpc(standings)
    assert "| small | 100 | 100 | 1.60 | 1.00 to 1.80 | 10 | 10 | 1.00 |" in section.blocks[0]
    assert len(section.losses) == 1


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

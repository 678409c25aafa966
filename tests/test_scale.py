"""The workload `scale`, its hosts, and the page that is written from its results."""

import dataclasses
import subprocess
import sys

import msgspec
import pytest

from asyncrl.training import session, wiring
from tests.probes import Counter
from tests.test_bench import ROOT, bench  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def results(bench):
    stored = (ROOT / "docs/sizing.json").read_bytes()
    return msgspec.json.decode(stored, type=bench("scale_report").Results)


def test_the_sizing_page_has_the_stored_results(bench, results, tmp_path):
    (page := tmp_path / "sizing.md").write_text(text := (ROOT / "docs/sizing.md").read_text())
    bench("scale_report").write(results, tmp_path)
    assert page.read_text() == text, "Run scripts/bench/scale_report.py docs."


def test_a_rate_counts_only_if_its_window_was_steady(bench, results):
    ideal = bench("scale_cases").RATE
    for result in results.values():
        result.steps_per_second, result.collected, result.delayed = ideal, 1.0, False
    results["ppo-16-8"].collected, results["ppo-64-8"].steps_per_second = 0.8, ideal / 2
    text = bench("scale_report").rates(results)
    assert "| PPO | 8 | 100%* | 50% | 100% |" in text
    assert "16 of the 18 runs" in text and "no delay" in text


def test_the_estimate_tells_the_cost_of_a_fragment_from_that_of_its_steps(bench, results):
    for name, rollout in ("ppo-16-1", 4), ("ppo-16-1 algo.rollout=32", 32):
        results[name].collected = 1.0
        results[name].costs["learner"].event_loop = 10 + 200 / rollout
    assert bench("scale_estimate").fragment_microseconds(results) == pytest.approx(200)


def test_a_pattern_that_matches_no_run_is_refused(tmp_path):
    command = [sys.executable, ROOT / "scripts/bench/scale.py", "ppo-17-*", "--to", tmp_path / "x"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "ppo-17-* matches none of: " in result.stderr


def test_a_joining_machine_starts_to_renew_its_leases_before_it_starts_its_actors(
    train, monkeypatch
):
    names = []

    def job_of_node(attempt, *args):
        names.extend(part.name for part in wiring.job_of_actors(attempt, [5, 6]).parts)
        return wiring.job_of_node(attempt, *args)

    monkeypatch.setattr(session, "job_of_node", job_of_node)
    train(env=Counter, repeatable=False)
    assert names.index("lease-5") < names.index("actor-5")


@pytest.mark.cluster
@pytest.mark.timeout(600)
def test_the_interfaces_confirm_that_a_host_is_sent_a_version_once_for_all_its_actors(bench):
    case = dataclasses.replace(bench("scale_cases").RANKS, actors=16, hosts=2)
    result = bench("scale").measure(case, seconds=16)
    first, second = result.links
    assert 0.7 < second.relayed / result.model_bytes < 1.3  # One of 4 may be at the window's edge.
    assert 0.7 < second.received / result.model_bytes < 1.35
    assert first.sent == pytest.approx(second.received, rel=0.3)
    assert result.costs["learner"].received == pytest.approx(
        result.costs["learner-1"].received, rel=0.4
    )

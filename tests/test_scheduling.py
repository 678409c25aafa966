"""The scheduling example: its env, its rules, and what PPO learns in it."""

import ast
import importlib
import itertools
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import asyncrl

EXAMPLES = Path(__file__).parent.parent / "examples"
with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
    scheduling = importlib.import_module("scheduling")
Cluster, Job, NODES = scheduling.Cluster, scheduling.Job, scheduling.NODES

# The first job leaves 8 nodes free until minute 10, while the others arrive.
BLOCKED = [Job(0, 24, 10), Job(1, 32, 4), Job(2, 8, 20), Job(3, 8, 7)]
# The first job fills the cluster until minute 10, so the rules choose among all the others.
FULL = [Job(0, 32, 10), Job(1, 16, 6), Job(2, 24, 2), Job(3, 16, 4), Job(4, 8, 5)]
# The second job needs 28 nodes at minute 10, which leaves 4 for one long job but not for two.
SPARE = [Job(0, 24, 10), Job(1, 28, 5), Job(2, 4, 50), Job(3, 4, 40)]
# Two jobs end together, and the nodes of both count as spare, though one would make room.
TIED = [Job(0, 8, 10), Job(0, 16, 10), Job(1, 12, 5), Job(2, 8, 50)]
# The shorter of the two that wait has the larger area.
AREAS = [Job(0, 32, 10), Job(1, 32, 2), Job(2, 4, 8)]


@pytest.mark.parametrize(
    ("rule", "jobs", "starts"),
    [
        ("fcfs", BLOCKED, [0, 10, 14, 14]),
        ("easy", BLOCKED, [0, 10, 14, 3]),
        ("sjf", BLOCKED, [0, 10, 14, 14]),
        ("sjf_fit", BLOCKED, [0, 22, 2, 10]),
        ("fcfs", FULL, [0, 10, 16, 18, 18]),
        ("easy", FULL, [0, 10, 16, 10, 14]),
        ("sjf", FULL, [0, 16, 10, 12, 12]),
        ("sjf_fit", FULL, [0, 15, 10, 12, 10]),
        ("easy", SPARE, [0, 10, 2, 15]),
        ("easy", TIED, [0, 0, 10, 2]),
        ("sjf_fit", AREAS, [0, 10, 12]),
        ("smallest_fit", AREAS, [0, 18, 10]),
    ],
)
def test_a_rule_gives_the_schedule_worked_out_for_it(rule, jobs, starts):
    assert dict(scheduling.follow(getattr(scheduling, rule), jobs)) == dict(
        zip(jobs, starts, strict=True)
    )


def test_a_rule_sees_past_the_slots_of_the_policy():
    jobs = [Job(0, NODES, 100 - i) for i in range(Cluster().slots + 5)]
    assert [job for job, _ in scheduling.follow(scheduling.sjf, jobs)] == jobs[::-1]


def naive_mean_wait(jobs, choose):
    """Looks at every minute, and counts the jobs that wait through it."""
    starts, waited = {}, 0
    for now in itertools.count():
        while True:
            queue = [i for i, job in enumerate(jobs) if job.arrival <= now and i not in starts]
            used = sum(jobs[i].nodes for i, at in starts.items() if now < at + jobs[i].runtime)
            fits = [i for i in queue if jobs[i].nodes <= NODES - used]
            if not fits or (chosen := choose(queue, fits)) not in fits:
                break
            starts[chosen] = now
        if len(starts) == len(jobs):
            return waited / len(jobs)
        waited += len(queue)


@pytest.mark.parametrize("number", scheduling.VALIDATION[:3])
@pytest.mark.parametrize("name", ["fcfs", "sjf", "sjf_fit", "smallest_fit"])
def test_the_return_and_the_reported_wait_match_a_simulation_of_every_minute(name, number):
    jobs = [Job(round(a), n, round(r)) for a, n, r in scheduling.stream(number)[:40]]
    choose = {
        "fcfs": lambda queue, fits: queue[0],
        "sjf": lambda queue, fits: min(queue, key=lambda i: jobs[i].runtime),
        "sjf_fit": lambda queue, fits: min(fits, key=lambda i: jobs[i].runtime),
        "smallest_fit": lambda queue, fits: min(
            fits, key=lambda i: jobs[i].nodes * jobs[i].runtime
        ),
    }[name]
    expected, rule = naive_mean_wait(jobs, choose), getattr(scheduling, name)
    env, total, done = Cluster(slots=len(jobs)), 0, False
    env.reset(options={"jobs": jobs})
    while not done:
        job = rule(env)
        _, reward, done, _, _ = env.step(env.queue.index(job) if job else env.slots)
        total += reward
    assert -total == pytest.approx(expected)
    assert scheduling.waits([scheduling.follow(rule, jobs)]).mean() == pytest.approx(expected)


@pytest.mark.parametrize("slots", [2, 32])
@pytest.mark.parametrize("seed", range(3))
def test_any_legal_play_gives_a_valid_schedule_and_is_paid_minus_its_mean_wait(slots, seed):
    env, rng, jobs = Cluster(slots), np.random.default_rng(seed), scheduling.stream(1000 + seed)
    obs, total, done = env.reset(options={"jobs": jobs})[0], 0, False
    while not done:
        assert obs in env.observation_space
        obs, reward, done, _, _ = env.step(rng.choice(obs["action_mask"].nonzero()[0]))
        total += reward
    assert sorted(job for job, _ in env.starts) == jobs
    for job, start in env.starts:
        assert start >= job.arrival
        assert sum(x.nodes for x, at in env.starts if at <= start < at + x.runtime) <= NODES
    assert -total == pytest.approx(np.mean([start - job.arrival for job, start in env.starts]))


def test_the_mask_allows_jobs_that_fit_and_waiting_for_something_that_will_happen():
    env = Cluster(slots=3)
    obs, _ = env.reset(options={"jobs": [Job(0, 24, 10), Job(0, 16, 5), Job(0, 8, 5)]})
    assert obs["action_mask"].tolist() == [1, 1, 1, 0]
    assert env.step(0)[0]["action_mask"].tolist() == [0, 1, 0, 1]
    for action in (0, 2):
        with pytest.raises(ValueError, match="not legal"):
            env.step(action)


@pytest.mark.parametrize("jobs", [[], [Job(0, NODES + 1, 1)], [Job(0, 0, 1)], [Job(0, 1, 0)]])
def test_jobs_that_cannot_run_are_refused(jobs):
    with pytest.raises(ValueError, match="at least one job"):
        Cluster().reset(options={"jobs": jobs})


def test_the_observation_hides_the_jobs_to_come():
    first, second = (
        Cluster().reset(options={"jobs": [Job(0, 4, 5), later]})[0]
        for later in (Job(1, 32, 1), Job(90, 1, 70))
    )
    np.testing.assert_equal(first, second)


def test_training_draws_no_stream_that_is_held_out(monkeypatch):
    test, validation, training = scheduling.TEST, scheduling.VALIDATION, scheduling.TRAINING
    assert test.stop <= validation.start < validation.stop <= training.start
    # With only three to draw from, a range that reached below its start would show.
    monkeypatch.setattr(scheduling, "TRAINING", training[:3])
    monkeypatch.setattr(scheduling, "stream", spy := mock.Mock(wraps=scheduling.stream))
    for seed in range(50):
        Cluster().reset(seed=seed)
    assert {call.args[0] for call in spy.call_args_list} == set(training[:3])


def test_the_interval_is_of_differences_on_the_same_stream():
    theirs = np.array([[0.0, 20], [100, 300], [50, 50], [7, 9]])
    ours = theirs + np.array([[-1], [-1], [-1], [-5]])  # Mean -2, and standard error 1.
    assert scheduling.paired(ours, theirs) == pytest.approx((-2, -3.96, -0.04))


def test_the_model_scores_a_job_alike_in_any_slot_and_obeys_the_mask():
    env = Cluster(slots=3)
    model = scheduling.JobScorer(env.observation_space, env.action_space)

    def chances(*queued):
        env.reset(options={"jobs": [Job(0, 16, 10), *queued]})
        obs = {key: torch.from_numpy(x)[None] for key, x in env.step(0)[0].items()}
        return model(asyncrl.Batch(obs=obs)).policy.probs[0]

    jobs = Job(0, 1, 90), Job(0, 32, 5), Job(0, 16, 1)
    forwards, backwards = chances(*jobs), chances(*jobs[::-1])
    assert forwards[1] == 0 < forwards[0] != forwards[2]
    torch.testing.assert_close(forwards, backwards[[2, 1, 0, 3]])


@pytest.mark.slow
def test_the_env_passes_the_checker(shell):
    result = shell("asyncrl", "check", "env=scheduling.Cluster")
    assert "has action masks\nIt keeps the contract." in result.stdout
    assert "warning" not in (result.stdout + result.stderr).lower()


def test_a_short_run_is_compared_with_every_rule(train, capsys, tmp_path):
    run = train(scheduling.SchedulingPPO, env=Cluster)
    rules, learned = scheduling.compare([run.dir], scheduling.VALIDATION[:2])
    assert learned.shape == (1, *rules["FCFS"].shape) == (1, 2, scheduling.JOBS)
    scheduling.report(rules, learned)
    row = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("FCFS  "))
    wait, _, difference = map(float, row.split()[1:4])
    assert wait + difference == pytest.approx(learned.mean(), abs=0.11)
    scheduling.plot(rules, learned, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_ppo_beats_the_rules_on_streams_that_it_did_not_train_on(shell, tmp_path):
    text = ast.get_docstring(ast.parse((EXAMPLES / "scheduling.py").read_text()))
    shell(*shlex.split(text.replace("\\\n", "").splitlines()[2]))
    rules, learned = scheduling.compare([tmp_path / "runs/jobs"])
    scheduling.report(rules, learned)
    for name, waits in rules.items():
        assert scheduling.paired(learned[0], waits)[2] < 0, name

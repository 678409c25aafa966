"""What needs root's namespaces, and no SLURM: a second machine, and a disk that fills."""

import json
import signal
import statistics

import pytest

import asyncrl
from tests.machines import two_machines
from tests.slowed import TRAIN, make_slow, spans_of

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]


def test_actors_join_from_another_machine_outlast_a_cut_link_and_leave(shell, tmp_path):
    words = "env=tests.probes.Counter loop=tests.probes.Signing algo.batch_size=256 algo.rollout=8"
    words += " algo.epochs=1 network.listen=true network.interface=link run.dir=run"
    with two_machines() as (here, there, cut):
        head = shell.start(
            *here, "asyncrl", "train", *words.split(), "stop.steps=1e9", "compile=false"
        )
        shell.wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists())
        run, guest = asyncrl.Run(tmp_path / "run"), shell.start(*there, "asyncrl", "join", "run")

        def wait_for_a_row(with_guest):
            seen = len(run.metrics)
            shell.wait_until(
                lambda: any(("loop/actor_2" in x) == with_guest for x in run.metrics[seen + 2 :]),
                90,
            )

        wait_for_a_row(with_guest=True)
        with cut():
            wait_for_a_row(with_guest=False)
        wait_for_a_row(with_guest=True)
        guest.send_signal(signal.SIGINT)
        assert guest.wait() == 130
        wait_for_a_row(with_guest=False)
        head.send_signal(signal.SIGINT)
        assert head.wait() == 130
    assert max(row["policy_lag_max"] for row in run.metrics) <= 1


def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(shell, tmp_path):
    script = """mkdir disk && mount -t tmpfs -o size=700k none disk &&
        asyncrl train env=cartpole run.dir=disk/run checkpoint.seconds=0 checkpoint.keep=99
        cp -r disk/run run"""
    error = shell("unshare", "--mount", "sh", "-c", script).stderr
    assert "No space left on device" in error and "Earlier checkpoints are whole" in error
    assert asyncrl.evaluate(tmp_path / "run", 1)["env_steps"] > 0


def test_a_trace_lines_up_machines_whose_clocks_differ(shell, tmp_path):
    make_slow(tmp_path, "model")
    with two_machines() as (here, there, _):
        head = shell.start(*here, *TRAIN.split(), "network.listen=true", "network.interface=link")
        shell.wait_until((tmp_path / "run/metrics.jsonl").exists)
        other = "unshare", "--uts", "--time", "--monotonic=86400", "--fork", "--kill-child"
        guest = shell.start(*there, *other, "sh", "-c", "hostname far && exec asyncrl join run")

        def has_joined():
            view = json.loads(shell("asyncrl", "top", "run", "--json", "--seconds=1").stdout)
            return any(x["host"] == "far" and x["steps_per_second"] for x in view["parts"])

        shell.wait_until(has_joined, 120)
        shell("asyncrl", "trace", "run", "--to=trace.json")
        head.send_signal(signal.SIGINT)
        assert (head.wait(), guest.wait()) == (130, 0)
    spans = spans_of(tmp_path / "trace.json")
    # A wait ends soon after a forward pass, which takes 40 ms, and never before it.
    passes = [end for _, end in spans["model-server", "thread", "act"]]
    waits = spans["actor-3", "wait for model server", "wait for model server"]
    delays = [min((end - x for x in passes), key=abs) for _, end in waits[:-1]]
    assert -1000 < statistics.median(delays) < 15_000

"""What needs root's namespaces, and no SLURM: a second machine, and a disk that fills."""

import signal

import pytest

import asyncrl
from tests.machines import two_machines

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

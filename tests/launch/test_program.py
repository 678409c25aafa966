import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from asyncrl import ConfigError, PartFailed, Program, Remote, remote

both_launchers = pytest.mark.parametrize("launcher", ["inline", "local"])


class Total(Remote):
    def __init__(self, start):
        self.value = start

    @remote
    def add(self, amount):
        self.value += amount
        return self.value


class Unbuildable(Remote):
    def __init__(self):
        raise KeyError("no such file")


async def add_replica(total, replica):
    return await total.add(replica), os.getpid()


async def forever():
    await asyncio.Event().wait()


@both_launchers
def test_replicas_share_one_remote_and_return_their_results(launcher):
    program = Program()
    program.spawn("workers", add_replica, program.serve("total", Total, 100), replicas=3)
    totals, pids = zip(*program.run(launcher)["workers"], strict=True)
    assert max(totals) == 103
    assert len({*pids, os.getpid()}) == (4 if launcher == "local" else 1)


@both_launchers
def test_a_part_that_raises_ends_the_program_by_name_with_its_traceback(launcher):
    program = Program()
    program.serve("table", Unbuildable)
    program.spawn("idle", forever)
    with pytest.raises(PartFailed, match=r"(?s)table failed.*raise KeyError.*no such file"):
        program.run(launcher)


@both_launchers
def test_a_program_runs_inside_a_running_event_loop(launcher):
    async def notebook_cell():
        program = Program()
        program.spawn("one", lambda: 7)
        return program.run(launcher)

    assert asyncio.run(notebook_cell()) == {"one": [7]}


def test_a_part_that_dies_is_named_and_takes_what_it_started_with_it(tmp_path):
    def die():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (tmp_path / "pid").write_text(str(child.pid))
        print("last words", flush=True)
        os._exit(5)

    program = Program()
    program.spawn("doomed", die)
    program.spawn("idle", forever)
    with pytest.raises(PartFailed, match=r"(?s)doomed-0 exited with code 5.*last words"):
        program.run("local")
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert not psutil.Process().children()


def test_an_argument_that_cannot_travel_is_refused_by_part():
    program = Program()
    program.spawn("worker", print, threading.Lock())
    with pytest.raises(ConfigError, match="worker-0 cannot be sent"):
        program.run("local")


def test_remotes_and_programs_need_no_torch(shell):
    code = "import asyncrl, sys; asyncrl.Program, asyncrl.Remote; print('torch' in sys.modules)"
    assert shell(sys.executable, "-c", code).stdout == "False\n"


def three_parts():
    program = Program()
    program.spawn("workers", add_replica, program.serve("total", Total, 0), replicas=2)
    return program


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs sbatch"),
        ({"slurm": {"node": 2}}, "Did you mean slurm.nodes"),
        ({"slurm": {"minutes": 0}}, "slurm.minutes=0 is out of range"),
        ({"slurm": {"nodes": 4}}, "Node 3 would have no part"),
        ({"slurm": {"actor_partition": "cpu"}}, "actor_partition is for training"),
        ({"slurm": {"options": {"requeue": True}}}, "Remove slurm.options.requeue"),
        ({"folder": "missing"}, "Cannot write in .*missing"),
        ({"launcher": "local", "slurm": {"dry_run": True}}, "dry_run needs"),
        ({"launcher": "slrum"}, "Did you mean slurm"),
    ],
)
def test_a_program_that_cannot_be_submitted_is_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        three_parts().run(**{"launcher": "slurm"} | arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "node", "message"),
    [
        ("totl", 0, "Did you mean total"),
        ("total", -1, "from 0"),
        ("workers", 2, "workers-0 is pinned to node 2. Set slurm.nodes=3"),
    ],
)
def test_a_pin_needs_a_part_and_a_node_that_exist(name, node, message):
    program = three_parts()
    with pytest.raises(ConfigError, match=message):
        program.pin(name, node)
        program.run("slurm", slurm={"nodes": 2, "dry_run": True})


def test_a_dry_run_asks_for_a_cpu_for_each_part_of_the_fullest_node(tmp_path, capsys):
    settings = {"nodes": 2, "gpus": 1, "dry_run": True}
    assert three_parts().run("slurm", slurm=settings, folder=tmp_path) == {}
    script = capsys.readouterr().out
    for line in "nodes=2", "cpus-per-task=2", "gpus-per-node=1", "no-requeue":
        assert f"#SBATCH --{line}\n" in script
    assert not list(tmp_path.iterdir())


def test_a_program_with_pins_and_slurm_settings_still_runs_on_one_machine(capsys):
    program = three_parts()
    program.pin("workers-1", 1)
    assert len(program.run("inline", slurm={"nodes": 2})["workers"]) == 2
    assert "slurm settings have no effect" in capsys.readouterr().err

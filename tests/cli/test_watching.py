"""`asyncrl top` and `asyncrl trace`, on runs that are limited by sleeps and not by the machine."""

import json
import os
import signal
import socket
import sys

import pexpect
import pytest
from rich.console import Console

import asyncrl
from asyncrl.cli.top_display import draw
from asyncrl.cli.watching import look
from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.launch.readings import Figures, Reading, Usage
from asyncrl.runs import jobs
from asyncrl.runs.folder import write_summary
from asyncrl.training.overview import overview
from tests.probes import Counter
from tests.slowed import TRAIN, make_slow, spans_of


class LiveRun:
    def __init__(self, shell, slow, words=""):
        self._shell = shell
        make_slow(shell.folder, *slow)
        self.process = shell.start(*TRAIN.split(), *words.split())
        shell.wait_until((shell.folder / "run/metrics.jsonl").exists)
        self.run = asyncrl.Run(shell.folder / "run")
        shell.wait_until(lambda: self.run.metrics)  # Its first batch needs every part.

    def wait_for(self, condition):
        """The first overview of which that holds. `self.parts` then has its parts by name."""

        def holds():
            self.view = look(self.run, 0.7)
            self.parts = {part.name: part for part in self.view.parts}
            return condition(self.view)

        self._shell.wait_until(holds, 120)
        return self.view

    def limited_by(self, slow, limit):
        make_slow(self._shell.folder, slow)
        return self.wait_for(lambda view: view.limit == limit and "Fewer" not in view.verdict)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait() == 130


def overlap(spans, others):
    return any(a < d and c < b for a, b in spans for c, d in others)


def test_the_verdict_follows_the_limit_from_envs_to_updates_to_the_model_server(shell):
    live = LiveRun(shell, ["env"])
    assert live.limited_by("env", "env").verdict.startswith("Limited by the env. ")
    assert 0 < live.parts["actor-0"].steps_per_second < 30  # A step sleeps for 1/25 s.
    view = live.limited_by("loss", "learner")
    assert view.verdict.startswith("Limited by the learner. Raise algo.minibatch_size")
    assert live.parts["learner"].lag == 1
    view = live.limited_by("model", "inference")
    assert view.verdict.startswith("Limited by the model server. Raise actors.loops")
    assert "model_servers (now 1)" in view.verdict
    live.stop()


@pytest.mark.slow
def test_the_verdict_names_a_full_service_and_an_actor_that_others_wait_for(shell):
    live = LiveRun(shell, ["service"])
    assert "services.judge, which is busy" in live.limited_by("service", "services.judge").verdict
    assert live.parts["services.judge"].calls_per_second > 0
    assert "the other actors wait" in live.limited_by("actor-1", "actor-1").verdict
    live.stop()


@pytest.mark.slow
def test_a_trace_shows_env_steps_forward_passes_and_updates_at_the_same_time(shell):
    live = LiveRun(shell, ["env", "model", "loss"])
    assert "5 of the 5 parts" in shell("asyncrl", "trace", "run", "--seconds=2").stdout
    spans = spans_of(*shell.folder.glob("trace-*.json"))
    steps, passes = spans["actor-0", "work", "env"], spans["model-server", "thread", "act"]
    updates = spans["learner", "stage", "update"]
    assert overlap(steps, passes) and overlap(steps, updates) and overlap(passes, updates)
    assert max(end - start for start, end in steps) >= 40_000
    assert overlap(spans["actor-0", "wait for model server", "wait for model server"], passes)
    assert spans["actor-0", "work", "rpc"] and spans["services.judge", "calls", "call judge"]
    assert max(end for each in spans.values() for _, end in each) == 2_000_000

    first, second = (
        {x["name"]: x for x in json.loads(shell(*words).stdout)["parts"]}
        for words in [("asyncrl", "top", "run", "--json", "--seconds=0.3")] * 2
    )
    assert list(first) == ["learner", "model-server", "services.judge", "actor-0", "actor-1"]
    for name, part in second.items():
        assert part["host"] == socket.gethostname() and part["memory_bytes"] > 1e6
        assert part["totals"]["cpu_seconds"] >= first[name]["totals"]["cpu_seconds"]
        for key in ("time", "sent_bytes", "received_bytes"):
            assert part["totals"][key] > first[name]["totals"][key]
    assert "Cannot write" in shell("asyncrl", "trace", "run", "--to=no/such", code=2).stderr
    assert "above 0" in shell("asyncrl", "trace", "run", "--seconds=0", code=2).stderr
    assert [x.suffix for x in live.run.dir.glob(".live/*/watch/*")] == [".roll"]
    live.stop()


@pytest.mark.slow
def test_a_hung_a_stopped_and_a_restarted_part_are_named_and_so_is_a_killed_run(shell):
    live = LiveRun(shell, ["env"], "faults.timeout=500")
    make_slow(shell.folder, "env", "hang")
    view = live.wait_for(lambda view: "no steps" in view.verdict)
    assert view.limit == "actor-1" and "tests/slowed.py" in view.verdict

    make_slow(shell.folder, "env")
    os.kill(pid := live.parts["model-server"].pid, signal.SIGSTOP)
    view = live.wait_for(lambda view: view.limit == "model-server")
    assert f"kill -CONT {pid}" in view.verdict and live.parts["model-server"].memory_bytes
    traced = shell("asyncrl", "trace", "run", "--seconds=0.2", "--to=t.json")
    assert "No spans: model-server has been stopped" in traced.stderr
    assert ("model-server", "not recorded", "stopped") in spans_of(shell.folder / "t.json")

    os.kill(pid, signal.SIGKILL)
    view = live.wait_for(lambda view: view.limit == "env" and view.steps_per_second)
    assert (view.restarts, live.parts["model-server"].restarts) == (1, 1)

    for process in [live.process, *live.process.children(recursive=True)]:
        process.kill()
    live.process.wait()
    for command in ("top", "trace"):
        assert "run was killed" in shell("asyncrl", command, "run", code=2).stderr


@pytest.mark.slow
def test_joined_actors_appear_and_are_unreachable_once_their_launcher_stops(shell):
    live = LiveRun(shell, ["env"], "network.listen=true network.interface=lo")
    guest = shell.start("asyncrl", "join", "run")
    live.wait_for(lambda _: "actor-3" in live.parts and live.parts["actor-3"].steps_per_second)
    guest.suspend()
    view = live.wait_for(lambda view: view.limit == "env" and not live.parts["actor-3"].pid)
    assert live.parts["actor-3"].state == "unreachable"
    assert "actor-3 cannot be asked" in rendered(view)
    guest.resume()
    guest.send_signal(signal.SIGINT)
    guest.wait()
    live.wait_for(lambda _: "actor-3" not in live.parts)
    live.stop()


@pytest.mark.slow
def test_the_live_view_follows_an_inline_run_until_it_ends(shell):
    live = LiveRun(shell, ["env"], "launcher=inline")
    live.wait_for(lambda view: view.limit == "inline")
    assert [x.name for x in live.parts.values() if x.memory_bytes] == ["learner"]
    shell("asyncrl", "trace", "run", "--seconds=1", "--to=t.json")
    assert ("actor-1", "work", "env") in spans_of(shell.folder / "t.json")
    words = ["-m", "asyncrl", "top", "run"]
    top = pexpect.spawn(sys.executable, words, cwd=shell.folder, env=shell.env | {"TERM": "xterm"})
    for text in ("launcher=inline", "actor-1", "launcher=inline"):
        top.expect(text, 60)
    live.stop()
    top.expect("run was interrupted", 60)
    top.expect(pexpect.EOF)
    assert top.wait() == 0


def test_a_run_that_is_not_live_says_why(train, monkeypatch):
    run = train(env=Counter)
    messages = {
        "finished": "has finished, at step 128",
        "failed": "error.log",
        "interrupted": "was interrupted, at step 128. To go on: asyncrl resume",
        "running": "was killed",
    }
    for status, message in messages.items():
        write_summary(run.dir, run.summary | {"status": status})
        with pytest.raises(ConfigError, match=message):
            look(run, 1)
    jobs.write(run.dir, ["7"], run.dir)
    for state, message in ("PENDING (Priority)", "queued: job 7 is PENDING"), ("RUNNING", "start"):
        monkeypatch.setattr(slurm, "state", {"7": state}.get)
        with pytest.raises(ConfigError, match=message):
            look(run, 1)


def rendered(view, **options):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(draw(view, "run", 80, **options))
    return captured.get()


def large_run(hosts, time):
    """The readings of 256 actors, of which actor-77 is the slowest, and of unknown parts."""

    def reading(name, number, own, notes=None):
        figures = Figures(time, 900 * time, 3, time / 2, 0, 0, own, notes or {})
        usage = Usage(time, time * 0.9, 200_000_000)
        return Reading(name, f"node{number % hosts}", "running", hash(name), None, figures, usage)

    own = {"steps": 250_000 * time, "version": 10 * time, "seconds/waiting": time, "fragments": 4}
    parts = [reading("learner", 0, own, {"env": "Limited by the env."})]
    parts += [reading(f"replay-{i}", i, {}) for i in range(2)]
    parts += [reading(f"relay-node{i}", i, {}) for i in range(hosts)]
    for i in range(256):
        own = {"steps": (400 if i == 77 else 1000) * time, "version": 10 * time - 2}
        own |= {"seconds/env": 0.7 * time, "seconds/inference": 0.3 * time}
        parts.append(reading(f"actor-{i}", i, own))
    return parts


@pytest.mark.parametrize(("hosts", "row"), [(8, "actor x32 node0"), (64, "actor x256 64 hosts")])
def test_256_actors_fit_on_one_screen(hosts, row):
    view = overview([large_run(hosts, 1), large_run(hosts, 3)], {"actor-5": 2})
    lines = [" ".join(line.split()) for line in rendered(view).splitlines()]
    assert len(lines) <= 26
    assert any(line.startswith(row) and "env 70%" in line for line in lines)
    assert any(line.startswith("slowest: 77") and "400" in line for line in lines)
    assert "replay-1 node1 900 calls 3 90% 200 MB 0 busy 90%" in lines
    assert rendered(view, every_part=True).count("actor-") == 256


def test_actors_that_are_still_being_built_give_no_verdict():
    first, last = large_run(8, 1), large_run(8, 3)
    for actor in first[-256:]:
        actor.figures.own = {}
    assert overview([first, last], {}).limit == "starting"


def test_the_lag_of_an_actor_does_not_depend_on_when_its_host_was_read():
    def readings(time):
        return [large_run(8, time)[0], large_run(8, time - 0.5)[-1]]

    assert overview([readings(1), readings(3)], {}).parts[1].lag == 2

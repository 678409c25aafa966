"""Training over real moolib: `make test-moolib`, which has a network of its own."""

import signal
import subprocess
import sys

import pytest

import asyncrl

pytestmark = [pytest.mark.moolib, pytest.mark.timeout(900), pytest.mark.usefixtures("isolated")]


def test_ppo_solves_cartpole_through_a_model_server(shell, tmp_path):
    words = "train env=cartpole transport=moolib inference=server compile=false run.dir=run"
    assert "no authentication" in shell("asyncrl", *words.split()).stdout
    assert asyncrl.evaluate(tmp_path / "run", 20)["return_mean"] >= 475


SMALL = """env=CartPole-v1 actors.processes=2 actors.loops=4 algo.rollout=4 compile=false
    learners.threads=1 faults.restarts=0 run.log_seconds=0"""
DQN = """algo=dqn algo.train_every=32 algo.learning_starts=64 algo.updates_per_step=0.125
    model.hidden=[16]"""


def on_two_nodes(shell, words):
    words = f"train {words} transport=moolib launcher=slurm slurm.nodes=2 run.dir=run"
    shell.env["PYTHONPATH"] = ""
    shell("asyncrl", *words.split())
    assert "run: finished" in (output := shell("asyncrl", "logs", "run", "--follow").stdout), output
    return asyncrl.Run(shell.folder / "run")


@pytest.mark.parametrize(
    "words",
    [
        # Its weights have 17 MB, so they reach the second node's relay in five chunks.
        pytest.param(
            """algo=ppo algo.batch_size=32 algo.epochs=1 model.hidden=[1450,1450] stop.steps=192
            inference=server model_servers=2""",
            id="large weights, servers and split ranks",
        ),
        pytest.param(
            f"{DQN} replay.shards=2 replay.prioritized=true stop.steps=640", id="shards and ranks"
        ),
    ],
)
def test_two_nodes_end_with_the_weights_that_zeromq_gives_on_one_machine(shell, words):
    words = f"{SMALL} {words} learners.count=2 repeatable=true"
    there = on_two_nodes(shell, words).summary
    shell("asyncrl", "train", *words.split(), "run.dir=here")
    here = asyncrl.Run(shell.folder / "here").summary
    assert there["updates"] and there["weights_digest"] == here["weights_digest"]


def test_an_unpaced_run_has_its_replay_server_on_the_second_node(shell):
    words = f"{SMALL} {DQN.replace('0.125', 'null')} replay.server=true +slurm.pin.replay=1"
    run = on_two_nodes(shell, f"{words} stop.steps=3000")
    assert run.summary["env_steps"] >= 3000
    assert any(row.get("updates_per_step") for row in run.metrics)


def test_a_run_with_shards_outlasts_the_death_of_an_actor_a_server_and_a_shard(shell, tmp_path):
    words = f"{SMALL.replace('restarts=0', 'restarts=3')} {DQN} replay.shards=2 inference=server"
    words += " transport=moolib stop.steps=1e9 run.dir=run"
    head = shell.start("sh", "-c", f"exec asyncrl train {' '.join(words.split())} >log")
    shell.wait_until((tmp_path / "run/metrics.jsonl").exists, 200)
    run = asyncrl.Run(tmp_path / "run")

    def train_on(restarts):
        """A lost fragment would stop this repeatable run within a few rounds."""
        shell.wait_until(lambda: run.summary["restarts"] >= restarts, 200)
        steps = run.summary["env_steps"]
        shell.wait_until(lambda: run.summary["env_steps"] > steps + 320, 200)

    for number, part in enumerate(["actor-1", "model-server", "replay-1"]):
        train_on(restarts=number)
        next(x for x in head.children(recursive=True) if x.name() == part).kill()
    train_on(restarts=3)
    head.send_signal(signal.SIGINT)
    assert (head.wait(), run.summary["restarts"]) == (130, 3)


NEW_PEERS = """
import asyncio, os, pathlib, weakref
import numpy as np
from asyncrl.rpc.moolib import Moolib

def open_peer(name):
    transport = Moolib(pathlib.Path.cwd(), "127.0.0.1", 60)
    transport.listen(name, lambda message, reply: reply(message))
    return transport

async def main():
    transport, replies, sent = open_peer("echo"), asyncio.Queue(), []
    busy = transport.connect("echo", replies.put_nowait, print)
    for peer in range(80):
        for _ in range(8):
            frame = np.full(450_000, peer, np.uint8)
            sent.append(weakref.ref(frame))
            busy.send([frame])
        open_peer(f"new{peer}")
        transport.connect(f"new{peer}", replies.put_nowait, print).send([frame])
        for _ in range(9):
            assert ((await replies.get())[0] == peer).all()
    del frame
    while any(ref() is not None for ref in sent):
        busy.send([b"small"])
        await replies.get()
    print("all answered and freed", flush=True)
    os._exit(0)  # As a part does: moolib's threads abort a Python that is shutting down.

asyncio.run(main())
"""


def test_new_peers_are_met_while_large_messages_are_on_their_way(tmp_path):
    """In a process of its own, because no time-out can interrupt a deadlock on the GIL."""
    command = [sys.executable, "-c", NEW_PEERS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "all answered and freed\n"), done.stderr


CUT_LINK = """
import asyncio, os, pathlib, subprocess
from asyncrl.rpc.moolib import Moolib

def set_link(state):
    subprocess.run(["ip", "link", "set", "lo", state], check=True)

async def main():
    set_link("up")
    server, client = (Moolib(pathlib.Path.cwd(), "127.0.0.1", 2) for _ in range(2))
    requests, heard = asyncio.Queue(), asyncio.Queue()
    server.listen("slow", lambda message, reply: requests.put_nowait(reply))

    def ask():
        client.connect("slow", heard.put_nowait, lambda: heard.put_nowait("lost")).send([b"ask"])

    ask()
    reply = await requests.get()
    await asyncio.sleep(1)  # Until moolib's own call has been answered, with nothing.
    set_link("down")
    reply([b"first"])
    print(await heard.get(), flush=True)
    set_link("up")
    server.listen("slow", lambda message, reply: reply([b"second"]))
    answer = "lost"
    while answer == "lost":
        ask()
        answer = await heard.get()
    print(answer, flush=True)
    os._exit(0)

asyncio.run(main())
"""


def test_a_caller_that_waits_over_a_cut_link_hears_of_it_and_can_call_again(tmp_path):
    """In a network namespace of its own, whose loopback goes down."""
    command = ["unshare", "--net", sys.executable, "-c", CUT_LINK]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "lost\n[b'second']\n"), done.stderr

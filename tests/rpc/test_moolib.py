"""Training over real moolib: `make test-moolib`, which has a network of its own."""

import subprocess
import sys

import pytest

import asyncrl

pytestmark = [pytest.mark.moolib, pytest.mark.timeout(900), pytest.mark.usefixtures("isolated")]


def test_ppo_solves_cartpole_through_a_model_server(shell, tmp_path):
    words = "train env=cartpole transport=moolib inference=server run.dir=run"
    assert "no authentication" in shell("asyncrl", *words.split()).stdout
    assert asyncrl.evaluate(tmp_path / "run", 20)["return_mean"] >= 475


def test_dqn_learns_through_a_replay_server_as_a_job_on_two_nodes(shell, tmp_path):
    words = "train algo=dqn env=cartpole transport=moolib replay.server=true stop.steps=15_000"
    words += " actors.processes=2 launcher=slurm slurm.nodes=2 run.dir=run"
    shell.env["PYTHONPATH"] = ""
    shell("asyncrl", *words.split())
    assert "run: finished" in shell("asyncrl", "logs", "run", "--follow").stdout
    run = asyncrl.Run(tmp_path / "run")
    assert not run.summary["restarts"] and asyncrl.evaluate(run)["return_mean"] > 100


NEW_PEERS = """
import asyncio, pathlib, weakref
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

asyncio.run(main())
"""


def test_new_peers_are_met_while_large_messages_are_on_their_way(tmp_path):
    """In a process of its own, because no time-out can interrupt a deadlock on the GIL."""
    command = [sys.executable, "-c", NEW_PEERS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "all answered and freed\n"), done.stderr

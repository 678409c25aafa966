"""What a failure in one part, or on another node, does to the rest of a job."""

import asyncio
import contextlib
import os

import pytest

from asyncrl import PartFailed, Program, Remote, RemoteError, Unavailable, remote
from asyncrl.launch import supervisor
from asyncrl.launch.local import LocalLauncher


@pytest.mark.timeout(100)
def test_after_a_failure_on_another_node_a_lead_that_cannot_stop_is_not_waited_for(
    tmp_path, monkeypatch
):
    async def save_to_a_dead_part():
        try:
            (tmp_path / "started").touch()
            await asyncio.Future()
        finally:
            await asyncio.Future()

    def hear_other_nodes():
        if (tmp_path / "started").exists():
            raise PartFailed("replay-1 died.")

    monkeypatch.setattr(supervisor, "STOP_GRACE", 1000)
    monkeypatch.setattr(supervisor, "FAILURE_GRACE", 0.1)
    (program := Program()).spawn("learner", save_to_a_dead_part)
    job = program.job()
    job.on_tick = hear_other_nodes
    with contextlib.closing(LocalLauncher()) as launcher, pytest.raises(PartFailed, match="replay"):
        launcher.run(job)


class Dying(Remote):
    @remote
    def pieces(self):
        os._exit(1)


class Fetching(Remote):
    def __init__(self, shard):
        self.shard = shard

    @remote
    async def fetch(self):
        await self.shard.pieces()

    @remote
    def broken(self):
        return 1 / 0


def test_a_method_that_lost_another_part_counts_as_unavailable_and_not_as_a_mistake():
    async def work(rank):
        errors = await asyncio.gather(rank.fetch(), rank.broken(), return_exceptions=True)
        return [(isinstance(x, RemoteError), isinstance(x, Unavailable)) for x in errors]

    program = Program()
    program.spawn("work", work, program.serve("rank", Fetching, program.serve("shard", Dying)))
    job = program.job()
    job.recover = lambda name, message: program.parts[name]
    with contextlib.closing(LocalLauncher()) as launcher:
        assert launcher.run(job)["work-0"] == [(True, True), (True, False)]

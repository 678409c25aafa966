"""Files of shared memory, between real processes."""

import asyncio
import dataclasses
import gc
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

import asyncrl
from asyncrl.rpc import shared
from asyncrl.rpc.shared import Gone, SharedFile

CONTENT = np.random.default_rng(0).bytes(9_000_001)


class Owner(asyncrl.Remote):
    def __init__(self):
        self.file, self.reads = SharedFile.create(len(CONTENT)).offer(), 0
        self.file.write(0, CONTENT)

    @asyncrl.remote
    async def name(self):
        return self.file

    @asyncrl.remote
    async def read_chunk(self, key, offset):
        self.reads += 1
        return shared.read_chunk(key, offset)

    @asyncrl.remote
    async def drop(self):
        self.file = SharedFile.create(1)  # Another file, which may get the same descriptor.
        self.file = SharedFile.create(1)
        return self.reads


def run(work):
    program = asyncrl.Program()
    # A process reads only the records whose classes it has imported.
    program.spawn("work", lambda owner, _: work(owner), program.serve("owner", Owner), SharedFile)
    return program.run("local")["work"][0]


def test_a_process_of_the_same_machine_opens_the_file_and_keeps_it_after_its_owner():
    async def work(owner):
        file = (await owner.name()).here()
        return await owner.drop(), file.map(mmap.ACCESS_READ)[:] == CONTENT

    assert run(work) == (0, True)


def test_a_copy_is_fetched_in_chunks_once_however_many_tasks_ask():
    async def work(owner):
        name = await owner.name()
        first, second = await asyncio.gather(*(name.copied(owner.read_chunk) for _ in "ab"))
        assert first is second is await name.copied(owner.read_chunk)
        return await owner.drop(), first.map(mmap.ACCESS_READ)[:] == CONTENT

    assert run(work) == (3, True)


def test_a_file_that_has_gone_is_not_mistaken_for_the_one_in_its_place():
    async def work(owner):
        name = await owner.name()
        await owner.drop()
        with pytest.raises(Gone):
            await name.copied(owner.read_chunk)
        return name.here()

    assert run(work) is None


def test_a_file_is_closed_with_its_last_reference():
    file = SharedFile.create(10).offer()
    name, fd = dataclasses.replace(file), file.fd
    assert name.here() is file
    del file
    gc.collect()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)


def test_where_memory_cannot_be_shared_a_run_copies_it_and_gives_the_same_weights(shell, tmp_path):
    words = "env=cartpole stop.steps=2048 eval.every=1024 eval.episodes=1 run.dir="
    shell("asyncrl", "train", *f"{words}shared".split())
    (tmp_path / "macos").mkdir()
    (tmp_path / "macos/sitecustomize.py").write_text("import os\ndel os.memfd_create\n")
    shell.env["PYTHONPATH"] = f"{tmp_path / 'macos'}{os.pathsep}{shell.env['PYTHONPATH']}"
    probe = [sys.executable, "-c", "from asyncrl.rpc.shared import CAN_SHARE; print(CAN_SHARE)"]
    assert subprocess.check_output(probe, env=shell.env, text=True) == "False\n"
    shell("asyncrl", "train", *f"{words}copied".split())
    first, second = (asyncrl.Run(tmp_path / name).summary for name in ("shared", "copied"))
    assert first["weights_digest"] == second["weights_digest"]
    assert first["best_eval_return"] == second["best_eval_return"]

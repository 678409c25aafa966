"""A damaged file in torch's compile cache costs one compilation, and no run."""

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import torch
from asyncrl.compute.compiled import Compiled

step = Compiled(lambda x: (x.sin() + 1).sum(), "The step")
print([step(torch.zeros(40)).item() for _ in range(3)], step.in_use)
"""


def test_truncated_files_neither_kill_a_run_nor_leave_it_eager(shell):
    cache = shell.folder / "cache"
    shell.env["TORCHINDUCTOR_CACHE_DIR"] = str(cache)

    def check():
        result = shell("python", "-c", PROGRAM)
        assert (result.stdout, result.stderr) == ("[40.0, 40.0, 40.0] True\n", "")

    def truncate(*patterns):
        paths = [path for pattern in patterns for path in cache.glob(pattern)]
        sizes = {path: path.stat().st_size for path in paths}
        for path, size in sizes.items():
            path.write_bytes(path.read_bytes()[: size // 2])
        assert sizes
        return sizes

    check()
    whole = truncate("*/*.so")
    check()
    assert {path: path.stat().st_size for path in whole} == whole
    whole = truncate("*/*.main.so", "*/*.main.cpp")
    check()
    assert not any(path.exists() and path.stat().st_size < size for path, size in whole.items())

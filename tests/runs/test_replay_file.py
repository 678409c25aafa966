"""A damaged file of replay costs only its own steps."""

import json

import numpy as np
import pytest

import asyncrl
from asyncrl.errors import ConfigError
from asyncrl.replay import Buffer
from asyncrl.runs.replay_file import ReplayFiles
from tests.probes import Counter
from tests.sharing import contents


@pytest.fixture
def run(replay_train):
    """Its episodes go on from each file of replay to the next."""
    env = {"factory": Counter, "kwargs": {"length": 1000}}
    replay = {"save": True, "prioritized": True}
    return replay_train("dqn", env=env, replay=replay, checkpoint={"seconds": 0})


def parts_of(run):
    with np.load(run.dir / "replay.npz") as archive:
        return json.loads(archive["index"].tobytes())["parts"]


def files_of(run):
    return ReplayFiles(run.dir, run.config, run.summary["env_steps"])


def flip(path, marker, offset):
    content = bytearray(path.read_bytes())
    content[content.rindex(marker) + offset] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("place", [(b"PK\3\4", -1), (b"NUMPY", 12), (b"PK\1\2", 10)])
def test_a_flipped_byte_is_refused_before_the_run_is_changed(run, place):
    part = parts_of(run)[1]
    flip(run.dir / part["file"], *place)
    before, steps = contents(run.dir), part["steps"]["default"]
    with pytest.raises(ConfigError, match=f"{part['file']} is damaged. It holds {steps} of"):
        asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    assert contents(run.dir) == before | {".saving": b""}


def check_links(run):
    """Gives the number of steps. One that is followed leads to the observation of the next."""
    buffer = Buffer(10_000)
    for state in files_of(run).read():
        buffer.extend(state["default"])
    saved = buffer.state_dict()
    (frames,), ahead = saved["frames"], saved["ahead"]
    obs, next_obs = np.moveaxis(frames["pool"][frames["places"]], 1, 0)
    (linked,) = np.nonzero(ahead)
    assert len(linked) > len(buffer) / 2
    np.testing.assert_array_equal(next_obs[linked], obs[linked + ahead[linked]])
    return len(buffer)


def test_without_one_file_the_other_steps_keep_their_links_and_priorities(run):
    first, lost, *rest = parts = parts_of(run)
    counts = [part["steps"]["default"] for part in parts]
    priorities = files_of(run).priorities()["default"]
    (run.dir / lost["file"]).unlink()
    kept = np.delete(priorities, np.s_[counts[0] : counts[0] + counts[1]])
    np.testing.assert_array_equal(files_of(run).priorities()["default"], kept)
    assert check_links(run) == sum(counts) - counts[1]
    with pytest.warns(UserWarning, match=f"goes on without its {counts[1]} of {sum(counts)} steps"):
        asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    assert run.summary["updates"] == 192 - 32
    assert [x["file"] for x in parts_of(run)[: len(rest) + 1]] == [
        x["file"] for x in (first, *rest)
    ]
    assert check_links(run) >= sum(counts) - counts[1] + 64


def test_damaged_priorities_cost_no_steps(run):
    files = [part["file"] for part in parts_of(run)]
    flip(run.dir / "replay.npz", b"NUMPY", 130)
    with pytest.warns(UserWarning, match="priorities in .* are damaged"):
        asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    assert [part["file"] for part in parts_of(run)][: len(files)] == files

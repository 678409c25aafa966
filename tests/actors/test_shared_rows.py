"""Observations that a model server reads from its actors' shared memory."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from asyncrl.actors import inference_client
from asyncrl.actors.model_server import ActRequest, ModelServer, _merged
from asyncrl.actors.shared_rows import RowReader, SharedRows, make_shared, naming_rows
from asyncrl.data import leaves
from tests.probes import Counter, Pixels, vector


class Mixed(Counter):
    observation_space = Dict(image=Pixels.observation_space, speed=Box(0, 9, (1,), np.float32))

    def obs(self):
        return {"image": Pixels.obs(self), "speed": super().obs()}


@pytest.mark.parametrize("env", [Pixels, Mixed, vector(Pixels)], ids=["images", "dict", "vector"])
def test_images_are_not_in_the_request_and_the_run_is_the_same(train, monkeypatch, env):
    sent, read = [], RowReader.read

    def reading(self, obs):
        sent.append(type(next(leaves(obs))[1]))
        return read(self, obs)

    monkeypatch.setattr(RowReader, "read", reading)
    shared = train(env=env, inference="server", stop={"steps": 64})
    assert set(sent) == {SharedRows}
    monkeypatch.setattr(inference_client, "CAN_SHARE", False)
    copied = train(env=env, inference="server", stop={"steps": 64})
    assert sent[-1] is np.ndarray
    assert shared.summary["weights_digest"] == copied.summary["weights_digest"]


def test_the_request_of_a_dead_actor_spoils_no_other():
    server, rows = ModelServer.__new__(ModelServer), np.arange(2)
    server._rows = RowReader()
    living, dead = (make_shared(np.zeros((4, 4096), np.uint8)) for _ in range(2))
    dead.file.path = "/proc/self/fd/0"
    named = (naming_rows(x, None, rows) for x in (dead, living))
    requests = [ActRequest({"obs": x}, None, rows) for x in named]
    first, second = _merged(requests, server._read_rows, lambda each: each[0].inputs["obs"])
    assert "may have died" in first.error and second.outputs.shape == (2, 4096)

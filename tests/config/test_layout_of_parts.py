"""Which node each part of a run is on."""

import pytest

from asyncrl import ConfigError
from asyncrl.config.layout import Layout
from asyncrl.config.schema import Config
from asyncrl.settings import build


def layout(nodes=2, actor_nodes=0, actors=4, served=("default",), **settings):
    config = build(Config, {"launcher": "slurm", **settings})
    config.services = {"tab": None}
    return Layout(config, nodes, actor_nodes, actors, list(served))


def test_each_node_has_a_rank_a_server_and_the_shard_of_its_own_actors():
    own = layout(model_servers=2, learners={"count": 2}, replay={"shards": 2})
    assert own.parts_on(0) == [
        "services.tab",
        "model-server",
        "replay",
        "actor-0",
        "actor-1",
        "learner",
    ]
    assert own.parts_on(1) == ["model-server-1", "replay-1", "actor-2", "actor-3", "learner-1"]
    servers = [own.servers_of(actor)["default"] for actor in range(4)]
    assert servers == ["model-server"] * 2 + ["model-server-1"] * 2


def test_an_actor_with_no_server_on_its_node_is_dealt_one():
    own = layout(nodes=1, actor_nodes=2, model_servers=2, served=("red", "blue"))
    assert (own.parts_on(1), own.parts_on(2)) == (["actor-0", "actor-1"], ["actor-2", "actor-3"])
    assert own.servers_of(0) == {"red": "model-server", "blue": "model-server-1"}
    assert own.servers_of(9) == {"red": "model-server-2", "blue": "model-server-3"}


def test_a_pin_moves_a_server_a_shard_or_a_service():
    pins = {"services": {"tab": 1}, "model-server": 1, "replay-0": 1}
    own = layout(actors=1, replay={"server": True}, slurm={"pin": pins})
    assert own.parts_on(0) == ["learner"]


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"services": {"tap": 1}}, "Did you mean services.tab"),
        ({"learner": 1}, "names no model server, replay shard or service"),
        ({"model-server": 2}, "from 0 to 1"),
        ({"model-server": "node2"}, "must be a node's number"),
    ],
)
def test_a_pin_that_cannot_be_kept_is_refused(pins, words):
    with pytest.raises(ConfigError, match=words):
        layout(slurm={"pin": pins}).parts_on(0)

"""The plan of a SLURM job, and the refusal of one that cannot fit. No cluster is needed."""

import re

import pytest
import torch

import asyncrl
from asyncrl import ConfigError
from asyncrl.cluster.resources import check_fits, requests_of
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.launch.slurm import NodeSize, Partition
from asyncrl.planning.footprint import nodes_of
from asyncrl.planning.planner import make_plan
from asyncrl.planning.traffic import traffic_of
from tests.algorithms.test_bc import demonstrate
from tests.games import Comings
from tests.language import Lookup
from tests.probes import Match, Pixels

GB = 10**9


class Table(torch.nn.Module):
    """An encoder with 40 MB of weights."""

    def __init__(self, space):
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(2_500_000, 4))

    def forward(self, x):
        return x + self.table[0]


LARGE = "model.encoder=tests.cluster.test_dry_run.Table model.shared=true"


def plan(words):
    (changes,) = overrides.parse(["env=CartPole-v1", "launcher=slurm", *words.split()])
    return make_plan(Composer().compose(changes))


def check(words, *nodes):
    own = plan(words)
    for request in requests_of(own).values():
        check_fits(own, request, Partition("main", list(nodes)) if nodes else None)


def test_a_thousand_actors_on_64_nodes_fit_on_a_page_with_no_slurm(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    asyncrl.train(
        "dqn",
        env=Pixels,
        launcher="slurm",
        actors={"processes": 1000},
        learners={"count": 8},
        model_servers=64,
        replay={"shards": 8, "capacity": 10**6},
        slurm={"nodes": 64, "gpus": 2, "dry_run": True},
    )
    script, _, shown = capsys.readouterr().out.partition("The job ")
    assert "--cpus-per-task=18\n" in script and len(shown.splitlines()) < 60
    assert max(map(len, shown.splitlines())) <= 100
    titles = re.findall(r"^(.*): about", shown, re.MULTILINE)
    assert titles[0] == "Node 0" and "Each of 7 nodes (8, 16, 24, 32, ..., 56)" in titles
    assert sum(int(x.split()[2]) if x.startswith("Each") else 1 for x in titles) == 64
    assert re.search(r"15 to 16 actors +\d+ MB each", shown) and " on cuda:1" in shown
    assert all(x in shown for x in ("fragments", "samples", "weights", "gradients"))
    assert "device=auto becomes cuda" in shown and "inference=auto becomes server" in shown


def test_a_server_shares_no_learners_gpu_while_another_is_free():
    words = "slurm.nodes=2 slurm.gpus=4 learners.count=4 model_servers=4 actors.processes=4"
    for node in nodes_of(plan(words)):
        gpus = sorted(part.device for part in node.parts if part.device != "cpu")
        assert gpus == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]


@pytest.mark.parametrize(
    ("pins", "cpus"), [("", 5), ("+slurm.pin.model-server-1=0 +slurm.pin.replay-1=0", 7)]
)
def test_a_job_asks_for_the_cpus_of_its_fullest_node(pins, cpus):
    words = "algo=dqn slurm.nodes=2 actors.processes=4 model_servers=2 replay.shards=2"
    assert requests_of(plan(f"{words} {pins}"))["run"].cpus == cpus


def test_a_server_that_a_jobs_gpu_brings_can_be_pinned():
    words = f"{LARGE} slurm.nodes=2 slurm.gpus=1 +slurm.pin.model-server=1"
    assert "model-server" in nodes_of(plan(words))[1].list_parts()


def test_weights_cross_the_network_and_take_memory_once_for_each_node():
    few, many = (plan(f"{LARGE} slurm.nodes=3 actors.processes={x}") for x in (3, 30))
    for own in few, many:
        traffic = traffic_of(own)
        assert traffic[2].received["weights"] == pytest.approx(40e6 / 1024, rel=0.01)
        assert traffic[0].sent["weights"] == 2 * traffic[2].received["weights"]
    assert nodes_of(many)[2].least_bytes - nodes_of(few)[2].least_bytes < 9 * 20e6


def test_observations_cross_the_network_only_to_a_distant_server():
    words = "slurm.nodes=2 actors.processes=2 inference=server"
    one, two = (traffic_of(plan(f"{words} model_servers={x}")) for x in (1, 2))
    assert one[1].sent["observations"] == 16 / 2 and "weights" not in one[1].received
    assert "observations" not in two[1].sent and two[1].received["weights"]


def test_ranks_fetch_their_samples_from_the_shards_and_exchange_gradients():
    words = "algo=dqn slurm.nodes=2 actors.processes=2 replay.shards=2 learners.count=2"
    own = plan(f"{words} algo.batch_size=64 algo.updates_per_step=0.5")
    first, second = map(traffic_of(own).get, (0, 1))
    row = 2 * 16 + 8 + 24
    assert first.sent["samples"] == second.sent["samples"] == row * 64 * 0.5 / 4
    assert first.sent["gradients"] == own.weights["default"].trained * 0.5
    assert "fragments" not in second.received  # Its shard has its own actor's.


REPLAY = "algo=dqn slurm.nodes=2 actors.processes=2 replay.capacity=2e7 stop.steps=1e8"


@pytest.mark.parametrize(
    ("words", "nodes", "message"),
    [
        (
            f"{REPLAY} replay.server=true +slurm.pin.replay=1 slurm.memory_gb=1.5",
            [],
            r"replay.capacity=20,000,000.* 2.1 GB on node 1.*\(replay, actor-1, relay-1\).*"
            "there are 1.6 GB.*replay.shards.*slurm.memory_gb",
        ),
        (REPLAY, [NodeSize(8, GB, 0), NodeSize(8, 2 * GB, 0)], "on node 0.*there are 2.0 GB"),
        (f"{LARGE} slurm.memory_gb=0.25", [], "weights are 40 MB, needs at least 0.3 GB on node 0"),
        (
            "actors.processes=99 slurm.actor_partition=cpu +slurm.actor_options.mem=1G",
            [],
            r"actors.processes=99 .* node 1.*\(99 actors, relay-1\).*slurm.actor_options.mem",
        ),
        ("slurm.memory_gb=2", [NodeSize(8, GB, 0)], "asks for 2,048 MiB.*main can give 953"),
        ("actors.processes=9", [NodeSize(8, GB, 0)], r"10 CPUs.*9 actors\).*slurm.cpus=8"),
        ("slurm.nodes=2", [NodeSize(8, GB, 0)], "slurm.nodes=2, but the partition main has 1 node"),
        (
            "slurm.nodes=2 slurm.gpus=1",
            [NodeSize(8, GB, 4), NodeSize(8, GB, 0)],
            "1 GPU for node 0.*can give 0 on each of 2 nodes",
        ),
        ("slurm.gpus=1 learners.count=2", [], r"Node 0 \(2 learners.*Set slurm.gpus=2"),
        ("slurm.gpus=2 device=cuda:2", [], "3 GPUs, for device=cuda:2"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_its_node_and_the_fix(words, nodes, message):
    with pytest.raises(ConfigError, match=message):
        check(words, *nodes)


@pytest.mark.parametrize(
    ("refused", "change"),
    [
        (f"{REPLAY} slurm.memory_gb=1.5", "replay.shards=2"),
        (f"{REPLAY} slurm.memory_gb=1.95", "stop.steps=1e6"),
        (f"{LARGE} slurm.memory_gb=0.25", "slurm.gpus=1 inference=local"),
    ],
)
def test_a_change_that_makes_room_is_accepted(refused, change):
    with pytest.raises(ConfigError, match="needs at least"):
        check(refused)
    check(f"{refused} {change}")


def test_a_real_submission_is_refused_too_and_a_dry_run_first_shows_its_plan(tmp_path, capsys):
    settings = {"env": "CartPole-v1", "launcher": "slurm", "run": {"dir": tmp_path / "run"}}
    for dry_run in False, True:
        slurm = {"memory_gb": 0.5, "dry_run": dry_run}
        with pytest.raises(ConfigError, match=r"actors.processes=64 needs at least 1.0 GB"):
            asyncrl.train("ppo", **settings, actors={"processes": 64}, slurm=slurm)
        assert ("64 actors" in capsys.readouterr().out) == dry_run
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["agents", "offline", "language"])
def test_every_family_has_a_plan(kind, request, tmp_path, monkeypatch, capsys):
    if kind == "agents":
        algo, settings = "dqn", {"env": Comings, "policies": "separate", "inference": "server"}
    elif kind == "offline":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        demonstrate("match/any-v0", Match(), lambda obs: 5)
        algo, settings = "bc", {"env": Match, "algo": {"dataset": "match/any-v0"}}
    else:
        model = {"pretrained": str(request.getfixturevalue("tiny")), "lora_rank": 2}
        algo, settings = "grpo", {"env": Lookup, "model": model}
        settings["algo"] = {"max_reply_tokens": 1}
    slurm = {"nodes": 2, "gpus": 2, "dry_run": True}
    asyncrl.train(algo, **settings, launcher="slurm", learners={"count": 2}, slurm=slurm)
    shown = capsys.readouterr().out
    assert re.search(r"learner-1 .* on cuda:1", shown) and "gradients" in shown
    assert ("model" in shown.partition("Node 0")[2].partition("Node 1")[0]) == (kind != "offline")

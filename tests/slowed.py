"""A run in which the file `slow`, in the working directory, says which kind of work sleeps."""

import json
import time
from pathlib import Path

import asyncrl
from tests.probes import Counter

TRAIN = """asyncrl train algo=tests.slowed.Slowed env=tests.slowed.Env loop=tests.slowed.Asking
    +services.judge._target_=tests.slowed.Judge inference=server actors.processes=2 actors.loops=2
    algo.rollout=2 algo.batch_size=8 algo.minibatch_size=8 algo.epochs=1 model.hidden=[8]
    compile=false stop.steps=1e9 run.dir=run"""


def make_slow(folder, *kinds):
    (folder / "next").write_text(" ".join(kinds))
    (folder / "next").replace(folder / "slow")


def is_slow(kind):
    return kind in Path("slow").read_text().split()


def pause(kind, seconds):
    if is_slow(kind):
        time.sleep(seconds)


class Env(Counter):
    def step(self, action):
        pause("env", 0.04)
        return super().step(action)


class Judge(asyncrl.Remote):
    @asyncrl.remote
    def judge(self):
        pause("service", 0.03)


class Asking(asyncrl.Loop):
    async def step(self, action):
        await self.services["judge"].judge()
        if self.index == 3:
            pause("actor-1", 0.08)
            while is_slow("hang"):
                time.sleep(0.05)
        return await super().step(action)


class Slowed(asyncrl.PPO):
    class Model(asyncrl.ActorCritic):
        def act(self, *args):
            pause("model", 0.04)
            return super().act(*args)

    def loss(self, model, batch):
        pause("loss", 0.2)
        return super().loss(model, batch)


def spans_of(path):
    """Check a file against the Trace Event Format, and give each span's start and end in
    microseconds, by its part, its track and its name."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    names = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["ph"] == "M"}
    assert len({tid for _, tid in names}) == len(names)
    spans, reached, begun = {}, {}, {}
    for event in (x for x in events if x["ph"] != "M"):
        pid, tid, start = event["pid"], event["tid"], event["ts"]
        if event["ph"] == "b":
            assert begun.setdefault((event["cat"], event["id2"]["local"]), event) is event
            continue
        if event["ph"] == "e":
            first = begun.pop((event["cat"], event["id2"]["local"]))
            track, start, end = "calls", first["ts"], start
        else:
            assert event["ph"] == "X" and start >= reached.get(tid, 0), "A thread's spans overlap."
            track, end = names[pid, tid], start + event["dur"]
            reached[tid] = end
        assert 0 <= start <= end
        key = names[pid, pid].split()[0], track, event["name"]
        spans.setdefault(key, []).append((start, end))
    assert not begun
    return spans

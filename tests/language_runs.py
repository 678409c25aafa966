"""Short runs of the tiny language model, whose batches are kept."""

import json
from typing import ClassVar

import pytest

import asyncrl
from asyncrl.config.overrides import merge
from tests.language import Lookup


class Recorder(asyncrl.GRPO):
    batches: ClassVar = []

    def update(self, batch, *args):
        self.batches.append(batch)
        return super().update(batch, *args)


@pytest.fixture(name="train")
def train_fixture(tiny, tmp_path_factory):
    def run(algo=Recorder, /, env=Lookup, **settings):
        small = {
            "launcher": "inline",
            "model": {"pretrained": tiny},
            "algo": {"batch_size": 8, "group_size": 4, "max_reply_tokens": 1, "lr": 1e-3},
            "actors": {"loops": 6},
            "stop": {"steps": 48},
            "run": {"dir": tmp_path_factory.mktemp("run"), "log_seconds": 0},
            "learners": {"threads": 1},
            "faults": {"restarts": 0},
        }
        Recorder.batches.clear()
        return asyncrl.train(algo, env=env, quiet=True, **merge(small, settings))

    return run


def rows(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run.dir / name).read_text().splitlines()]

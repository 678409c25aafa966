import gzip
import http.server
import json
import os
import shutil
import socket
import struct
import sys
import threading

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import asyncrl
from asyncrl.runs import artifacts

SECRET = "a-long-secret-value"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Every address that wandb knows is a closed port on loopback, and its files are the test's."""
    for name in [x for x in os.environ if x.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        values = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": nowhere}
        values["_STATS_COREWEAVE_METADATA_BASE_URL"] = nowhere
        values |= {f"{x}_DIR": str(tmp_path / x) for x in ("CACHE", "CONFIG", "DATA")}
        for name, value in values.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield


def records(path):
    """A .wandb file is a LevelDB log: a header of 7 bytes, and records cut into 32 KiB blocks."""
    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


class Written:
    """What wandb wrote for a run, over all its starts."""

    def __init__(self, run):
        files = sorted(run.dir.glob("logs/wandb/*/*.wandb"), key=lambda x: x.stat().st_mtime)
        found = {}
        for record in (record for path in files for record in records(path)):
            kind = record.WhichOneof("record_type")
            found.setdefault(kind, []).append(getattr(record, kind))
        self.kinds, self.runs = set(found), found["run"]
        self.history = [values(x.item) for x in found["history"]]
        self.steps = [x.step.num for x in found["history"]]
        self.config = values(item for x in found["config"] for item in x.update)
        self.summary = values(item for x in found["summary"] for item in x.update)
        self.axes = {x.name: x.step_metric for x in found["metric"]}
        self.exit_codes = [x.exit_code for x in found["exit"]]


def figures(rows):
    return [{k: x for k, x in row.items() if x is not None and k[0] != "_"} for row in rows]


def test_a_live_run_and_its_resumes_are_one_wandb_run(train, monkeypatch, capfd):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    run = train(
        env="cartpole",
        run={"wandb": "team/tests", "name": f"{SECRET} http://me:hunter2@127.0.0.1"},
        eval={"every": 64, "episodes": 1},
        checkpoint={"seconds": 0, "keep": 9},
    )
    asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    written = Written(run)
    assert {(x.run_id, x.entity, x.project) for x in written.runs} == {(run.id, "team", "tests")}
    assert figures(written.history) == figures(run.metrics)
    assert written.steps == list(range(len(run.metrics))) and written.exit_codes == [0, 0]
    assert written.axes["learner/loss"] == written.axes["updates"] == "env_steps"
    assert written.axes["eval/return_mean"] == "eval/env_steps"
    assert written.config["algo"] == run.config["algo"] and written.config["stop"]["steps"] == 192
    for key in ("status", "env_steps", "steps_per_second", "weights_digest"):
        assert written.summary[key] == run.summary[key]
    everything = b"".join(x.read_bytes() for x in run.dir.glob("logs/wandb/**/*") if x.is_file())
    assert b"MY_TOKEN" in everything
    assert SECRET.encode() not in everything and b"hunter2" not in everything
    assert not written.kinds & {"environment", "stats", "output_raw"}
    assert not any("wandb" in path for path in artifacts.paths(run.dir))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_the_command_sends_each_row_once_and_again_only_if_it_was_trained_again(train, shell):
    run = train(env="cartpole", checkpoint={"seconds": 0, "keep": 9})
    command = "asyncrl", "runs", "mirror", run.dir, "--wandb", "tests"
    assert "To upload it: wandb sync" in shell(*command).stdout
    shell(*command)
    assert figures(Written(run).history) == figures(run.metrics)
    asyncrl.resume(run, checkpoint=64, quiet=True)
    shell(*command)
    written = Written(run)
    assert [row["env_steps"] for row in written.history] == [32, 64, 96, 128, 96, 128]
    assert written.steps == list(range(6)) and {x.run_id for x in written.runs} == {run.id}


class Broken(asyncrl.PPO):
    def loss(self, model, batch):
        if self.updates:
            raise RuntimeError("broken")
        return super().loss(model, batch)


@pytest.mark.slow
def test_a_failed_run_fails_in_wandb(train, tmp_path):
    with pytest.raises((asyncrl.PartFailed, RuntimeError)):
        train(Broken, env="cartpole", run={"wandb": "tests"})
    written = Written(asyncrl.Run(tmp_path / "run-0"))
    assert (written.exit_codes, written.summary["status"]) == ([1], "failed")


def test_training_goes_on_without_the_library(train, tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    run = train(env="cartpole", run={"wandb": "tests"})
    said = capfd.readouterr().err
    assert run.summary["status"] == "finished" and said.count("pip install wandb") == 1
    assert f"asyncrl runs mirror {run.dir} --wandb tests" in said


@pytest.mark.slow
@pytest.mark.parametrize("key", ["", "k" * 40], ids=["no login", "no server"])
def test_training_goes_on_when_wandb_fails(train, monkeypatch, capfd, key):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setattr("asyncrl.runs.mirror._SECONDS_TO_FINISH", 8)
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    run = train(env="cartpole", run={"wandb": "tests"})
    assert run.summary["status"] == "finished" and "--wandb tests" in capfd.readouterr().err


@pytest.mark.parametrize("project", ["https://wandb.example/team", "a/b/c", "team/", SECRET])
def test_what_is_no_project_is_refused_before_the_run_starts(train, tmp_path, monkeypatch, project):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    with pytest.raises(asyncrl.ConfigError, match="ENTITY/PROJECT") as error:
        train(env="cartpole", run={"wandb": project})
    assert SECRET not in str(error.value) and not (tmp_path / "run-0").exists()


class Server(http.server.BaseHTTPRequestHandler):
    """As much of a W&B server as the library needs to make one run, and to resume it."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        request, history = json.loads(body) if body[:1] == b"{" else {}, self.server.history
        if lines := request.get("files", {}).get("wandb-history.jsonl"):
            history[lines["offset"] :] = lines["content"]
        variables = request.get("variables") or {}
        name, url = variables.get("name"), f"http://127.0.0.1:{self.server.server_port}/upload"
        files = [{"name": x, "uploadUrl": url} for x in variables.get("files", [])]
        project = {"name": "tests", "entity": {"name": "team"}}
        bucket = {"id": "1", "name": name, "project": project}
        earlier = bucket | {
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "summaryMetrics": history[-1] if history else "{}",
            "wandbConfig": '{"t": {}}',
            "config": "{}",
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }
        data = {
            "viewer": {"id": "1", "entity": "team", "username": "me"},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files},
            "upsertBucket": {"bucket": bucket},
            "model": project | {"bucket": earlier if history else None},
        }
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_server_gets_just_the_rows_that_it_lacks(train, shell, monkeypatch):
    def received():
        return figures(map(json.loads, server.history))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.history, server.bodies = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = {"WANDB_MODE": "online", "WANDB_API_KEY": "k" * 40, "MY_TOKEN": SECRET}
        online["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        shell.env |= online
        for name, value in online.items():
            monkeypatch.setenv(name, value)
        try:
            run = train(env="cartpole", run={"wandb": "tests", "name": SECRET})
            assert received() == figures(run.metrics)
            del server.history[2:]  # As if they had never arrived.
            asyncrl.resume(run, stop={"steps": 192}, quiet=True)
            assert received() == figures(run.metrics)
            shutil.rmtree(run.dir / "logs")  # As in a copy from a registry.
            said = shell("asyncrl", "runs", "mirror", run.dir, "--wandb", "tests").stdout
            assert received() == figures(run.metrics) and f"/team/tests/runs/{run.id}" in said
            assert not any(SECRET.encode() in body for body in server.bodies)
        finally:
            server.shutdown()

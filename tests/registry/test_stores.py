import concurrent.futures
import re
import shutil
import threading

import httpx
import msgspec
import pytest
import yaml

import asyncrl
from asyncrl.registry import store
from asyncrl.registry.transfer import open_store
from asyncrl.runs.record import Artifact, Input
from tests import sharing
from tests.sharing import Made, contents


def test_publishing_twice_changes_nothing_and_pulling_gives_the_same_files(train, place, tmp_path):
    run = train(env="cartpole")
    (run.dir / ".live").mkdir()
    (run.dir / ".live/key").write_text("the run's key")
    id = asyncrl.publish(run, place, notes="first", version="pole:v1")
    first = open_store(place).get(id)
    stamps = {x: x.stat().st_mtime_ns for x in tmp_path.glob("[sr]*/*artifacts/*")}
    assert stamps and asyncrl.publish(run, place) == id and open_store(place).get(id) == first
    assert stamps == {x: x.stat().st_mtime_ns for x in tmp_path.glob("[sr]*/*artifacts/*")}
    pulled = asyncrl.pull(id[:6], place, tmp_path / "pulled")
    theirs, ours = contents(pulled.dir), contents(run.dir)
    assert theirs.keys() - first.artifacts.keys() == {"run.json", "pulled.json"}
    assert all(theirs[path] == ours[path] and path[0] != "." for path in first.artifacts)
    assert asyncrl.publish(pulled, place) == id and open_store(place).get(id) == first
    assert asyncrl.evaluate(pulled, 2)["returns"] == asyncrl.evaluate(run, 2)["returns"]
    with pytest.raises(asyncrl.ConfigError, match="never overwritten"):
        asyncrl.pull(id, place, pulled.dir)
    with pytest.raises(asyncrl.ConfigError, match=f"pole:v1 is already the run {id}"):
        asyncrl.publish(train(env="cartpole"), place, version="pole:v1")
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    with pytest.raises(asyncrl.ConfigError, match="never changes"):
        asyncrl.publish(run, place)


def test_a_version_that_a_later_run_has_is_refused_with_that_runs_id(train, tmp_path):
    earlier, later, place = train(env="cartpole"), train(env="cartpole"), tmp_path / "runs.yaml"
    asyncrl.publish(earlier, place)
    asyncrl.publish(later, place, version="pole:v1")
    with pytest.raises(asyncrl.ConfigError, match=f"pole:v1 is already the run {later.id}"):
        asyncrl.publish(earlier, place, version="pole:v1")


def test_a_run_goes_from_a_file_to_a_registry_and_back_with_its_inputs(train, registry, tmp_path):
    asyncrl.evaluate(run := train(env="cartpole"), 1)
    id = asyncrl.publish(run.evaluations[0], tmp_path / "a.yaml", notes="1e5")
    asyncrl.publish(id, registry, source=tmp_path / "a.yaml")
    asyncrl.publish(id, tmp_path / "b.yaml", source=registry)
    assert (tmp_path / "a.yaml").read_text() == (tmp_path / "b.yaml").read_text()
    assert contents(tmp_path / "a.artifacts") == contents(tmp_path / "b.artifacts")
    assert open_store(tmp_path / "b.yaml").get(id).notes == "1e5"


def test_a_resumed_run_replaces_its_earlier_state_and_not_the_reverse(train, tmp_path):
    run, file = train(env="cartpole"), tmp_path / "runs.yaml"
    earlier = shutil.copytree(run.dir, tmp_path / "earlier")
    asyncrl.publish(run, file)
    asyncrl.publish(asyncrl.resume(run, stop={"steps": 256}, quiet=True), file)
    asyncrl.publish(earlier, file)
    assert [x.outcome.env_steps for x in open_store(file).heads(9)] == [256]


def test_a_lost_input_is_refused_unless_the_registry_has_it(train, tmp_path):
    first = train(env="cartpole")
    second = train(env="cartpole", init_from=first)
    asyncrl.publish(first, tmp_path / "has.yaml")
    shutil.rmtree(first.dir)
    with pytest.raises(asyncrl.ConfigError, match="cannot be found"):
        asyncrl.publish(second, tmp_path / "new.yaml")
    assert not list(tmp_path.glob("*new*"))
    asyncrl.publish(second, tmp_path / "has.yaml")
    asyncrl.publish(second, tmp_path / "new.yaml", allow_missing=True)
    assert [len(open_store(tmp_path / x).heads(9)) for x in ("has.yaml", "new.yaml")] == [2, 1]


PATHS = ["../out", "/tmp/out", "a/../../out", ".live/stage", "jobs.json", "pulled.json", "torch.py"]


@pytest.mark.parametrize("path", [*PATHS, "inputs/x/config.yaml", "config.yaml/x", "a\0", ""])
def test_a_path_that_no_run_may_have_is_refused_with_nothing_written(tmp_path, path):
    made, file = Made(), tmp_path / "runs.yaml"
    open_store(file, create=True).add([run := made.run(1, {"fine": b"x"})], made)
    run.artifacts[path] = run.artifacts["fine"]
    file.write_text(yaml.safe_dump({"format": 1, "runs": [msgspec.to_builtins(run)]}))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(asyncrl.ConfigError, match="which no run may have"):
        asyncrl.pull(run.id, file, tmp_path / "new/pulled")
    assert set(tmp_path.rglob("*")) == before


def test_a_wrong_hash_is_refused_going_in_and_coming_out(place, tmp_path):
    made = Made()
    first = made.run(1, {"weights": b"right"})
    second = made.run(2, inputs=[Input(first.id, "init_from")])
    made.blobs[artifact := first.artifacts["weights"]] = b"wrong"
    with pytest.raises(asyncrl.ConfigError, match="does not have its hash"):
        open_store(place, create=True).add([second, first], made)
    assert not open_store(place, create=True).heads(9)
    assert {x.name for x in tmp_path.glob("shared/*")} <= {".runs.yaml.lock"}
    made.blobs[artifact] = b"right"
    open_store(place, create=True).add([second, first], made)
    next(tmp_path.rglob(artifact.sha256)).write_bytes(b"wrong")
    with pytest.raises(asyncrl.ConfigError, match="does not have its hash"):
        asyncrl.pull(second.id, place, tmp_path / "out/pulled")
    assert not list(tmp_path.glob("out/*"))


BOMB = "a: &a [1, 1]\n" + "".join(
    f"{y}: &{y} [{f'*{x},' * 9}]\n" for x, y in zip("abcdefghijk", "bcdefghijkl", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "too large"),
        ("[" * 10**5, "nesting"),
        ("&a [*a]", "too large"),
        ("#" * 16_000_001, "limit is 16 MB"),
        ("format: 2\nruns: []", "Upgrade asyncrl"),
        ("lr: 0.1", "not written by asyncrl"),
        ("!!python/object/apply:os.mkdir [made]", "not valid YAML"),
        ("format: 1\nruns: [{format: 1, id: 7}]", "cannot be read"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_registry_is_refused_and_kept(tmp_path, text, message):
    (file := tmp_path / "runs.yaml").write_text(text)
    with pytest.raises(asyncrl.ConfigError, match=message):
        open_store(file, create=True)
    assert contents(tmp_path) == {"runs.yaml": text.encode()}


def test_the_server_refuses_what_the_client_would(registry):
    api, made = f"{registry}/api/v1", Made()
    assert re.match(r"http://127\.0\.0\.1:", registry)
    run, right = made.run(1), {"Authorization": f"Bearer {sharing.TOKEN}"}
    body = msgspec.json.encode([run])
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert httpx.post(f"{api}/runs", content=body, headers=headers).status_code == 401
        assert httpx.put(f"{api}/artifacts/{'0' * 64}", headers=headers).status_code == 401
    assert "not been uploaded" in httpx.post(f"{api}/runs", content=body, headers=right).text
    for bad in (body.replace(b"summary.json", b"../summary"), b"[1]", b"\xff", b"[" * 10**5):
        assert httpx.post(f"{api}/runs", content=bad, headers=right).status_code == 400
    large = httpx.post(f"{api}/runs", content=b" " * (store.LARGEST_RECORDS + 1), headers=right)
    assert large.status_code == 413
    run.artifacts["huge"] = Artifact("0" * 64, store.LARGEST_ARTIFACT + 1)
    with pytest.raises(asyncrl.ConfigError, match="The limit is 2,000,000,000"):
        open_store(registry).add([run], made)
    assert httpx.get(f"{api}/runs").json() == []
    assert "/api/v1/leaderboard" in httpx.get(f"{api}/openapi.json").json()["paths"]


def test_a_leaderboard_has_the_latest_evaluation_of_each_run_or_else_the_run(registry):
    made = Made()
    runs = [made.run(1, score=9.0), made.run(2, score=5.0), made.run(3, env="Other-v0")]
    of_first = {"kind": "evaluation", "inputs": [Input(runs[0].id, "evaluated")]}
    runs += [made.run(4, score=8.0, **of_first), made.run(5, score=3.0, **of_first)]
    open_store(registry).add([*runs, made.run(6, score=None)], made)
    rows = httpx.get(f"{registry}/api/v1/leaderboard", params={"env": "Env-v0"}).json()
    assert [row["id"] for row in rows] == [runs[1].id, runs[4].id]
    assert httpx.get(f"{registry}/api/v1/envs").json() == {"Env-v0": 2, "Other-v0": 1}


def test_concurrent_publishers_lose_nothing(place, tmp_path):
    made = Made()
    runs = [made.run(i, {"weights": bytes([i % 5]) * 1000}) for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda run: open_store(place, create=True).add([run], made), runs))
    assert added == [[run.id] for run in runs]
    assert [x.id for x in open_store(place).heads(99)] == [run.id for run in reversed(runs)]


def test_a_server_killed_in_an_upload_keeps_all_that_it_acknowledged(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCRL_TOKEN", sharing.TOKEN)
    (server, url), made, acknowledged = sharing.serve(shell), Made(), []
    large, killed = made.run(0, {"weights": bytes(4 << 20)}), threading.Event()

    def publish_on(first):
        for number in range(first, 10**6, 3):
            run = made.run(number, {"weights": str(number).encode() * 1000})
            acknowledged.extend(open_store(url).add([run], made))

    def half():
        yield bytes(2 << 20)
        killed.wait(60)

    headers = {"Authorization": f"Bearer {sharing.TOKEN}", "Content-Length": str(4 << 20)}
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        address = f"{url}/api/v1/artifacts/{large.artifacts['weights'].sha256}"
        upload = pool.submit(httpx.put, address, content=half(), headers=headers, timeout=60)
        shell.wait_until(lambda: any(x.stat().st_size for x in tmp_path.rglob(".*.partial")))
        publishers = [pool.submit(publish_on, first) for first in (1, 2, 3)]
        shell.wait_until(lambda: len(acknowledged) > 12)
        server.kill()
        killed.set()
    assert upload.exception() and all(isinstance(x.exception(), OSError) for x in publishers)
    server.wait()
    _, url = sharing.serve(shell)
    assert not list(tmp_path.rglob(".*.partial")) and not open_store(url).get(large.id)
    for id in acknowledged:
        weights = asyncrl.pull(id, url, tmp_path / id).dir / "weights"
        assert weights.read_text() == str(int(id[1:], 16)) * 1000
    assert open_store(url).add([large], made) == [large.id]


def test_an_evaluation_from_before_a_resume_leaves_the_leaderboard(train, registry):
    asyncrl.evaluate(run := train(env="cartpole"), 1)
    asyncrl.publish(run.evaluations[0], registry)
    asyncrl.publish(asyncrl.resume(run, stop={"steps": 256}, quiet=True), registry)
    board = f"{registry}/api/v1/leaderboard?env=CartPole-v1"
    assert [row["id"] for row in httpx.get(board).json()] == [run.id]
    asyncrl.evaluate(run, 1)
    id = asyncrl.publish(run.evaluations[-1], registry)
    assert [row["id"] for row in httpx.get(board).json()] == [id]


def test_publishing_again_repairs_an_artifact_that_was_cut_short(place, tmp_path):
    run = (made := Made()).run(1, {"weights": b"whole"})
    open_store(place, create=True).add([run], made)
    (stored := next(tmp_path.rglob(run.artifacts["weights"].sha256))).write_bytes(b"who")
    run.notes = "again"
    open_store(place).add([run], made)
    assert stored.read_bytes() == b"whole"

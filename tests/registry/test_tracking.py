import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import asyncrl
from asyncrl.experiments import compare
from asyncrl.runs.secrets import hide
from tests import sharing


def record_of(run):
    return json.loads((run.dir / "run.json").read_text())


def test_a_run_records_its_code_packages_hardware_and_files(maze):
    commit = sharing.commit(Path.cwd())
    sharing.git(Path.cwd(), "remote", "add", "origin", "https://me:hunter2@example.org/me/maze?t=1")
    Path("prizes/table.py").write_text("def prize():\n    return 3.0\n")
    record = record_of(run := maze())
    (start,) = record["starts"]
    code = {"repository": "https://example.org/me/maze", "commit": commit, "dirty": True}
    assert start["code"] == code and start["packages"]["torch"] == torch.__version__
    assert int(start["hardware"]["cores"]) > 0
    assert "+    return 3.0" in (run.dir / "changes.patch").read_text()
    saved = {x.removeprefix("modules/") for x in record["artifacts"] if x.startswith("modules/")}
    assert saved == sharing.MAZE.keys() - {"unrelated.py"}
    assert "checkpoints/step-000000128.pt" in record["artifacts"]
    for path, artifact in record["artifacts"].items():
        assert artifact["sha256"] == hashlib.sha256((run.dir / path).read_bytes()).hexdigest()
    assert asyncrl.Run(run.id[:8]).dir == run.dir


def test_a_secret_is_recorded_as_its_variable_and_still_reaches_the_env(maze, monkeypatch):
    monkeypatch.setenv("SIMULATOR_API_KEY", secret := "s3cret-of-the-simulator")
    monkeypatch.setattr("sys.argv", ["asyncrl", "train", f"env.kwargs.login={secret}"])
    sharing.commit(Path.cwd())
    Path("unrelated.py").write_text(f"KEY = '{secret}'")
    Path("maze.py").write_text(
        sharing.MAZE["maze.py"].replace("self.size =", "assert len(login) == 23; self.size =")
    )
    run = maze(**{"env.kwargs.login": "${oc.env:SIMULATOR_API_KEY}"})
    assert asyncrl.evaluate(run, 1)["return_mean"] == 6
    for folder in (run.dir, run.evaluations[0].dir):
        assert not any(secret.encode() in x for x in sharing.contents(folder).values())
    (run.dir / "note.txt").write_text(secret)
    with pytest.raises(asyncrl.ConfigError, match=r"note\.txt holds the secret in SIMULATOR_API"):
        asyncrl.publish(run, "runs.yaml")
    monkeypatch.delenv("SIMULATOR_API_KEY")
    with pytest.raises(asyncrl.ConfigError, match=r"SIMULATOR_API_KEY\. Set that variable"):
        asyncrl.evaluate(run)


def test_a_resumed_run_keeps_its_id_and_a_resumed_copy_gets_another(train, tmp_path):
    id = (run := train(env="cartpole")).id
    copy = asyncrl.Run(shutil.copytree(run.dir, tmp_path / "copy"))
    for each in (run, copy):
        asyncrl.resume(each, stop={"steps": 256}, quiet=True)
    assert run.id == id != copy.id and len(record_of(run)["starts"]) == 2
    assert [(x["role"], x["id"]) for x in record_of(copy)["inputs"]] == [("resumed", id)]


def test_lineage_is_published_whole_and_each_link_can_be_run_again(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.chdir(tmp_path)
    expert = train(env="cartpole")
    asyncrl.record(expert, "expert-v0", 2)
    small = {"launcher": "inline", "stop": {"steps": 100}, "quiet": True, "eval": {"every": None}}
    clone = asyncrl.train("bc", env="cartpole", algo={"dataset": "expert-v0"}, **small)
    tuned = train(env="cartpole", init_from=clone)
    score = asyncrl.evaluate(tuned, 3, seed=5)["returns"]
    id, weights = asyncrl.publish(tuned.evaluations[0], "runs.yaml"), asyncrl.load(tuned).model
    for folder in (expert.dir, clone.dir, tuned.dir, tmp_path / "datasets"):
        shutil.rmtree(folder)
    monkeypatch.setenv("ASYNCRL_HOME", str(tmp_path / "colleague"))
    pulled = asyncrl.pull(id, "runs.yaml", "pulled")
    inputs = {
        record_of(x)["kind"] + x.summary["name"][:2]: x
        for x in map(asyncrl.Run, pulled.dir.glob("inputs/*"))
    }
    assert len(list(pulled.dir.glob("inputs/*"))) == 4
    assert asyncrl.rerun(pulled, quiet=True).summary["returns"] == score
    assert (asyncrl.rerun(inputs["recordingpp"], quiet=True).dir / "dataset/data").is_dir()
    assert asyncrl.rerun(inputs["trainingbc"], quiet=True, launcher="inline").summary["updates"]
    again = asyncrl.rerun(record_of(pulled)["inputs"][0]["id"], quiet=True, launcher="inline")
    torch.testing.assert_close(asyncrl.load(again).model.state_dict(), weights.state_dict())
    assert [x["role"] for x in record_of(again)["inputs"]] == ["init_from", "rerun"]


def test_a_rerun_uses_the_saved_code_and_reports_what_differs(maze, capsys):
    run = maze()
    Path("prizes/table.py").write_text("def prize():\n    return 100.0\n")
    import prizes.table

    record = record_of(run)
    record["starts"][0]["packages"] |= {"numpy": "0.1", "gone": "1"}
    (run.dir / "run.json").write_text(json.dumps(record))
    Path("maps/size.txt").write_text("4")
    again = asyncrl.rerun(run, stop={"steps": 64})
    report = capsys.readouterr().out
    assert f"re-run of {run.id}" in report and "Score: 6 then, 6 now (+0)" in report
    assert "numpy 0.1 -> " in report and "only then: gone" in report
    assert asyncrl.evaluate(again, 1)["return_mean"] == 6
    assert asyncrl.evaluate(run, 1)["return_mean"] == 8, "Its own run has the current code."
    assert __import__("sys").modules["prizes.table"] is prizes.table


def test_an_evaluation_and_a_fine_tuning_are_repeated_once_their_checkpoint_has_gone(train):
    first = asyncrl.evaluate(run := train(env="cartpole", checkpoint={"keep": 1}), 3)
    tuned = train(env="cartpole", init_from=run.dir)
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    again = asyncrl.rerun(run.evaluations[0], quiet=True)
    assert (again.summary["returns"], again.summary["env_steps"]) == (first["returns"], 128)
    assert again.head.inputs[0] == run.evaluations[0].head.inputs[0]
    again = asyncrl.rerun(tuned, quiet=True)
    assert again.head.inputs[0] == tuned.head.inputs[0]
    torch.testing.assert_close(*(asyncrl.load(x).model.state_dict() for x in (tuned, again)))
    with pytest.raises(asyncrl.ConfigError, match="holds no policy"):
        asyncrl.resume(run.evaluations[0])


def test_a_home_that_cannot_be_written_stops_nothing(train, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ASYNCRL_HOME", str(tmp_path / "file/home"))
    run = train(env="cartpole")
    with pytest.warns(UserWarning, match="not tracked"):
        assert asyncrl.evaluate(run, 2)["episodes"] == 2


def test_data_that_is_not_there_is_refused(maze):
    for pattern, message in [("mpas", "matches no file"), ("../x", "within the current folder")]:
        with pytest.raises(asyncrl.ConfigError, match=message):
            maze(**{"run.include": [pattern]})


def test_a_run_folder_from_before_records_opens_whole(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/untracked-run.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    id, rows = (run := asyncrl.Run(tmp_path / "run")).id, asyncrl.Run(tmp_path / "run").metrics
    expected = json.loads((tmp_path / "evaluation.json").read_text())["returns"]
    assert asyncrl.evaluate(run, 3)["returns"] == expected
    pulled = asyncrl.pull(
        asyncrl.publish(run, tmp_path / "a.yaml"), tmp_path / "a.yaml", tmp_path / "b"
    )
    assert asyncrl.load(pulled).act([0, 0, 0, 0]) in (0, 1)
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    assert run.id == id and run.metrics[: len(rows)] == rows and run.summary["env_steps"] == 256


def test_a_secret_may_start_with_a_slash_and_a_keys_file_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET", "/x9Fq2+LmZ0pQ")
    monkeypatch.setenv("KEY_FOLDER", str(tmp_path))
    assert hide(["/x9Fq2+LmZ0pQ", str(tmp_path)]) == ["${oc.env:AWS_SECRET}", str(tmp_path)]


def test_an_evaluation_on_changed_code_says_so_and_is_no_seed_of_the_others(maze, capsys):
    asyncrl.evaluate(run := maze(), 1)
    assert "has changed" not in capsys.readouterr().err
    Path("maze.py").write_text(sharing.MAZE["maze.py"] + "# Edited.")
    asyncrl.evaluate(run, 1)
    assert "maze.py, which has changed" in capsys.readouterr().err
    assert [list(x.settings) for x in compare.group(run.evaluations)] == [["code"]] * 2


def test_a_pulled_inline_run_repeats_exactly(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    id = asyncrl.publish(run := train(env="cartpole"), "runs.yaml")
    again = asyncrl.rerun(asyncrl.pull(id, "runs.yaml", "pulled"), quiet=True)
    torch.testing.assert_close(*(asyncrl.load(x).model.state_dict() for x in (run, again)))

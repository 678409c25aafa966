import sqlite3
from pathlib import Path

import httpx
import pytest

import asyncrl
from asyncrl.registry.web.database import Database
from asyncrl.runs.record import Input
from tests import sharing
from tests.probes import Counter, Quitting


def board(registry, env):
    rows = httpx.get(f"{registry}/api/v1/leaderboard", params={"env": env}).json()
    return [(row["id"], row["outcome"]["return_mean"]) for row in rows]


def test_a_row_is_the_latest_whole_evaluation_of_the_last_checkpoint(train, registry):
    run = train(env="Acrobot-v1", checkpoint={"seconds": 0})
    score = asyncrl.evaluate(run, 1, eval={"max_steps": 500})["return_mean"]
    assert asyncrl.evaluate(run, 1, eval={"max_steps": 20})["return_mean"] == -20
    assert asyncrl.evaluate(run, 1, loop=Quitting)["return_mean"] == -1
    asyncrl.evaluate(run, 1, checkpoint=96)
    asyncrl.publish(run, registry)
    assert board(registry, "Acrobot-v1") == [(run.evaluations[0].id, score)]
    assert len(httpx.get(f"{registry}/api/v1/runs").json()) == 5


def test_evaluations_go_with_a_run_from_one_registry_to_another(train, tmp_path):
    asyncrl.evaluate(run := train(env=Counter), 1)
    asyncrl.publish(run, tmp_path / "a.yaml")
    asyncrl.publish(run.id, tmp_path / "b.yaml", source=tmp_path / "a.yaml")
    assert asyncrl.pull(run.evaluations[0].id, tmp_path / "b.yaml", tmp_path / "c").summary[
        "returns"
    ]


@pytest.mark.parametrize(
    ("file", "old", "new", "same"),
    [
        ("maze.py", "class Walk", "# A remark.\nRATE = 3\nclass Walk", True),
        ("maze.py", "self.left -= 1", "self.left -= 3", False),
        ("prizes/table.py", "2.0", "3.0", False),
        ("maps/size.txt", "3", "4", False),
    ],
)
def test_envs_with_one_name_share_a_board_only_if_their_code_agrees(maze, file, old, new, same):
    first = maze()
    asyncrl.evaluate(first, 1)
    assert first.head.env == first.evaluations[0].head.env
    assert first.head.env == asyncrl.rerun(first, quiet=True).head.env
    Path(file).write_text(Path(file).read_text().replace(old, new), newline="\r\n")
    assert (maze().head.env == first.head.env) == same


def test_a_database_of_format_1_is_ranked_again(tmp_path):
    made, database = sharing.Made(), Database(tmp_path)
    files = {"summary.json": b'{"lengths": [20]}', "config.yaml": b"eval: {max_steps: 20}"}
    run = made.run(1, score=-500.0)
    used = [Input(run.id, "evaluated")]
    cut = made.run(2, files, -20.0, kind="evaluation", inputs=used)
    for artifact, content in made.blobs.items():
        database.path(artifact.sha256).write_bytes(content)
    database.add([run, cut])
    with sqlite3.connect(tmp_path / "registry.sqlite") as db:
        db.executescript("UPDATE runs SET score = -20 WHERE id != subject; PRAGMA user_version = 1")
    assert [x.id for x in database.leaderboard("Env-v0", 9)] == [cut.id]
    assert [x.id for x in Database(tmp_path).leaderboard("Env-v0", 9)] == [run.id]

import pytest

import asyncrl
from asyncrl.runs import mlflow


@pytest.mark.slow
def test_a_resume_deletes_nothing_from_mlflow(train, tmp_path, monkeypatch):
    def synced():
        mlflow.sync(client, run.dir)
        experiment = client.get_experiment_by_name("CartPole-v1").experiment_id
        found = client.search_runs([experiment], run_view_type=3)
        assert {x.info.lifecycle_stage for x in found} == {"active"}
        return {x.info.run_name: x for x in found}

    monkeypatch.chdir(tmp_path)
    client = mlflow.connect(f"sqlite:///{tmp_path}/mlflow.db")
    run = train(env="cartpole", run={"name": "own"}, checkpoint={"seconds": 0, "keep": 9})
    id = synced()["own"].info.run_id
    asyncrl.resume(run, stop={"steps": 192}, quiet=True)
    (theirs,) = synced().values()
    assert theirs.info.run_id == id and len(client.get_metric_history(id, "updates")) == 6
    assert (theirs.data.params["stop.steps"], theirs.data.tags["now.stop.steps"]) == ("128", "192")
    asyncrl.resume(run, checkpoint=64, quiet=True)
    assert synced()["own (superseded)"].info.run_id == id != synced()["own"].info.run_id

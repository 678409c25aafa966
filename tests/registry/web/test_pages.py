"""The whole of examples/share.py, and what a browser then shows."""

import re
import signal
import socket
import sys
import tarfile
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import asyncrl
from asyncrl.registry.transfer import open_store
from asyncrl.runs import mlflow
from tests import sharing
from tests.browser import PATIENCE, open_page, screenshot

SOURCES = Path(sys.prefix, "sources")


@pytest.fixture
def page():
    with open_page() as page:
        yield page


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_two_libraries_are_published_reproduced_and_shown(shell, registry, page, tmp_path):
    with tarfile.open(next(SOURCES.glob("stable_baselines3-*.tar.gz"))) as tar:
        tar.extractall(tmp_path, filter="data")
    commit = sharing.commit(next(tmp_path.glob("stable_*")).rename(tmp_path / "stable-baselines3"))
    shell.env["OMP_NUM_THREADS"] = "1"
    output = shell("python", "-m", "share", registry, "stable-baselines3").stdout
    assert output.count("is a re-run of") == output.count("Packages: the same.") == 4
    heads = open_store(registry).heads(9)
    in_file = open_store(tmp_path / "published.yaml").heads(9)
    assert [x.id for x in heads] == [x.id for x in in_file] and len(heads) == 4
    assert all(x.outcome.return_mean > 40 and x.outcome.env_steps == 10_240 for x in heads)

    page.goto(registry)
    page.get_by_role("link", name="CartPole-v1", exact=True).click()
    libraries = page.locator("td[data-name=library]").all_inner_texts()
    assert sorted(libraries) == ["asyncrl", "stable-baselines3"]
    screenshot(page, "leaderboard", clip={"x": 0, "y": 0, "width": 1100, "height": 340})
    page.locator("tr", has_text="stable-baselines3").get_by_role("link").click()
    expect(page.get_by_text(re.compile("^Evaluation "))).to_be_visible()
    page.locator("li", has_text="evaluated").get_by_role("link").first.click()
    expect(page.get_by_text(f"asyncrl pull {heads[-1].id} --from {registry}")).to_be_visible()
    for ready in ("img').naturalWidth", "video').videoWidth"):
        assert page.evaluate(f"""async () => {{
            while (!document.querySelector('{ready}) await new Promise(x => setTimeout(x, 50));
            return true }}""")
    above_the_video = {"x": 0, "y": 0, "width": 1100, "height": 900}
    screenshot(page, "run-page", full_page=True, clip=above_the_video)
    page.get_by_role("link", name="Code, packages").click()
    expect(page.get_by_text(commit)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="this copy of its repository").click()
    with tarfile.open(download.value.path()) as tar:
        assert "stable_baselines3/ppo/ppo.py" in tar.getnames()


def test_names_and_notes_stay_text(registry, page):
    text, made = '"><img src=x onerror="document.title=1"><b>&amp;#?', sharing.Made()
    files = {"config.yaml": text.encode(), "modules/a<b>#.py": text.encode(), "page.html": b"<b>"}
    run = made.run(
        1, files | {"metrics.jsonl": b"{"}, name=text, notes=text, env=text, library=text
    )
    open_store(registry).add([run], made)
    page.goto(registry)
    for link in ("li a", "td a", "text=Code, packages"):
        page.locator(link).first.click()
        assert text in page.inner_text("main") and not page.locator("b, [onerror]").count()
    for path in (
        f"compare?run={run.id}&seeds=grouped",
        "?view=groups",
        f"?{urlencode({'q': text})}",
    ):
        page.goto(f"{registry}/{path}")
        assert text in page.inner_text("main") and not page.locator("b, [onerror]").count()
    expect(page.get_by_role("searchbox")).to_have_value(text)
    assert page.request.get(f"{registry}/runs/{run.id}/curve.png").ok
    served = page.request.get(f"{registry}/runs/{run.id}/files/page.html")
    assert served.headers["content-disposition"].startswith("attachment")


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_mlflow_shows_local_runs_and_takes_a_mirrored_one(
    shell, train, page, tmp_path, monkeypatch
):
    longer = {"stop": {"steps": 4096}, "eval": {"every": None}}
    local = train(env="cartpole", run={"name": "local-run"}, **longer)
    ui = shell.start("asyncrl", "ui", "--port", "0")
    url = next(line for line in ui.stdout if "runs are at" in line).split()[4]
    family = ui.children(recursive=True)
    try:
        monkeypatch.setenv("ASYNCRL_HOME", str(tmp_path / "teammate"))
        live = train(env="cartpole", run={"name": "mirrored-run", "mlflow": url})
        asyncrl.resume(live, stop={"steps": 256}, quiet=True)
        client = mlflow.connect(url)
        experiment = client.get_experiment_by_name("CartPole-v1").experiment_id
        found = {x.info.run_name: x.info for x in client.search_runs([experiment])}
        assert len(client.search_runs([experiment])) == 2
        for run in (local, live):
            info = found[run.summary["name"]]
            history = client.get_metric_history(info.run_id, "learner/loss")
            assert [(x.step, x.value) for x in history] == [
                (x["env_steps"], x["learner/loss"]) for x in run.metrics
            ]
            assert info.status == "FINISHED"
        page.goto(f"{url}/#/experiments/{experiment}/runs")
        expect(page.get_by_text("mirrored-run")).to_be_visible(timeout=PATIENCE)
        address = f"{url}/#/experiments/{experiment}/runs/{found['local-run'].run_id}"
        page.goto(f"{address}/artifacts")
        expect(page.get_by_text("checkpoints").first).to_be_visible(timeout=PATIENCE)
        page.goto(f"{address}/model-metrics?workflowType=machine_learning")
        page.get_by_role("searchbox").fill("_mean")
        expect(page.get_by_text("local-run (return_mean)")).to_be_visible(timeout=PATIENCE)
        page.wait_for_selector(".plotly")
        screenshot(page, "mlflow", clip={"x": 0, "y": 0, "width": 815, "height": 610})
    finally:
        ui.send_signal(signal.SIGINT)
        assert ui.wait(60) == 130
    shell.wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family), 10)


def test_training_goes_on_when_the_mlflow_server_is_down(train, capfd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = train(env="cartpole", run={"mlflow": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    assert run.summary["status"] == "finished" and "asyncrl runs mirror" in capfd.readouterr().err
    with pytest.raises(asyncrl.ConfigError, match="MLFLOW_TRACKING_PASSWORD"):
        train(env="cartpole", run={"mlflow": "http://me:hunter2@127.0.0.1"})

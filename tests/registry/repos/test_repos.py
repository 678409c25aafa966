import json
import sys
import zipfile

import pytest

import asyncrl
from asyncrl.registry.repos import components, git
from tests import sharing


def test_components_are_inferred_without_running_anything_and_can_be_saved(tmp_path):
    files = {k: x for k, x in sharing.BANDIT.items() if k != "components.yaml"}
    files["src/nets/__init__.py"] = f"open('{tmp_path}/sprung', 'w')\nclass Pusher:\n    'Another.'"
    sharing.commit(
        tmp_path / "repo", files | {"old.py": "print 1", "tests/test_a.py": "class T: 0"}
    )
    repo = asyncrl.Repo(f"file://{tmp_path}/repo")
    assert repo.components == {
        "pusher.Pusher": {"class": "pusher.Pusher", "arguments": {"push_to": 0}},
        "nets.Pusher": {"class": "nets.Pusher", "about": "Another."},
        "train": {
            "script": "train.py",
            "about": "Finds the best constant push.",
            "arguments": {"push-to": 0, "lr": 0.5, "fail": False},
        },
    }
    repo.save_components(saved := tmp_path / "components.yaml")
    assert asyncrl.Repo(tmp_path / "repo", components=saved).components == repo.components
    with pytest.raises(
        asyncrl.ConfigError, match=f"(?s)class: nets.Pusher.*{repo.commit}.*--trust"
    ):
        repo.build("nets.Pusher").call("train")
    assert not (tmp_path / "sprung").exists()


def test_a_script_is_a_tracked_run_that_is_pinned_to_its_commit(bandit):
    first = sharing.git(bandit, "rev-parse", "HEAD")
    sharing.commit(bandit, {"train.py": "raise SystemExit(3)"})
    run = asyncrl.Repo(bandit, first[:8], trust=True).run("pusher", push_to=1)
    saved = json.loads((run.dir / "files/agent.json").read_text())
    assert saved == {"push_to": 1, "lr": 1e-3, "fail": False} and run.config["commit"] == first
    assert (run.summary["env_steps"], run.summary["return_mean"]) == (20, 5)
    with pytest.raises(asyncrl.PartFailed, match="exited with 3"):
        asyncrl.Repo(bandit, trust=True).run("pusher", run={"dir": "failed"})
    assert asyncrl.Run("failed").summary["status"] == "failed"
    bandit.rename("gone")
    again = asyncrl.rerun(run, trust=True, component={"arguments": {"lr": 2}})
    assert json.loads((again.dir / "files/agent.json").read_text()) == saved | {"lr": 2}
    score = asyncrl.evaluate(again, 3, trust=True)
    assert asyncrl.rerun(again.evaluations[0], trust=True).summary["returns"] == score["returns"]
    for use in (asyncrl.evaluate, asyncrl.rerun):
        with pytest.raises(asyncrl.ConfigError, match="--trust"):
            use(run)


def test_a_class_is_built_called_and_saved_from_the_shell(bandit, shell):
    words = "repo", "run", "bandit", "pusher.Pusher", "0", "run.dir=run", "--trust", "--call"
    assert "It takes: more" in shell("asyncrl", *words, "train", "less=1", code=2).stderr
    shell("asyncrl", *words, "train", "1")
    assert asyncrl.Run("run").summary["result"] == 1
    assert 8 <= asyncrl.evaluate("run", trust=True, env="CartPole-v1")["return_mean"] <= 11


def test_a_virtual_environment_is_its_own_and_is_made_once(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "import importlib.util, tiny\nassert not importlib.util.find_spec('torch')"
    files = {"go.py": script, "requirements.txt": "--no-index\n./tiny-1.0-py3-none-any.whl"}
    with zipfile.ZipFile(
        sharing.write(tmp_path / "repo", files) / "tiny-1.0-py3-none-any.whl", "w"
    ) as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    sharing.commit(tmp_path / "repo")
    run = asyncrl.Repo("repo", venv=True, trust=True).run("go.py")
    made = next(home.glob("venvs/*/ready")).stat().st_mtime_ns
    asyncrl.rerun(run, trust=True)
    assert [x.stat().st_mtime_ns for x in home.glob("venvs/*/ready")] == [made]
    packages = json.loads((run.dir / "run.json").read_text())["starts"][0]["packages"]
    assert packages.keys() == {"python", "tiny"}


def test_a_login_in_a_git_url_is_used_and_never_kept(bandit, home, tmp_path, monkeypatch):
    url = "https://me:hunter2@example.org/bandit"
    rewrite = {"COUNT": "1", "KEY_0": f"url.file://{bandit}.insteadOf", "VALUE_0": url}
    for name, value in rewrite.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    run = asyncrl.Repo(url, trust=True).run("pusher")
    assert run.config["repository"] == "https://example.org/bandit"
    assert not any(
        b"hunter2" in x for folder in (home, run.dir) for x in sharing.contents(folder).values()
    )


def test_what_is_no_repository_is_refused(bandit):
    assert git.url_of("DLR-RM/stable-baselines3") == "https://github.com/DLR-RM/stable-baselines3"
    for source in ("--upload-pack=touch sprung", "ext::sh -c 'touch sprung'", "", "./nowhere"):
        with pytest.raises(asyncrl.ConfigError, match="is no folder"):
            asyncrl.Repo(source)
    sharing.git(bandit, "tag", "v1.0")
    with pytest.raises(asyncrl.ConfigError, match=r"no commit v1\.1\. Did you mean v1\.0"):
        asyncrl.Repo(bandit, "v1.1")
    with pytest.raises(asyncrl.ConfigError, match="cannot be fetched"):
        asyncrl.Repo(bandit.parent)


TYPED = sharing.BANDIT["components.yaml"]


@pytest.mark.parametrize(
    "content",
    [TYPED.encode("utf-8-sig"), TYPED.encode("utf-16"), TYPED.replace("\n", " \r\n").encode()],
    ids=["bom", "utf-16", "crlf"],
)
def test_components_read_the_same_however_they_were_saved(content):
    found = components.read(content, "file")
    assert found == components.read(TYPED.encode(), "file")
    assert found.components["pusher"].arguments["lr"] == 0.001


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  pusher", "\tpusher", "spaces, not tabs"),
        ("script:", "scirpt:", "Did you mean script"),
        ("left:", "1.10:", "Put text in quotes"),
        ("train.py", "../train.py", "within the repository"),
        ("pusher.load", "pusher.py", "not an import path"),
        ("lr: 1e-3", "push-to: 1", "push-to is given twice"),
        ("env: CartPole-v1", "env_kwargs: {size:4}", "space after its colon"),
        ("env: CartPole-v1", "about: café", "not UTF-8"),
    ],
)
def test_a_mistake_in_components_is_named(old, new, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        components.read(TYPED.replace(old, new).encode("cp1252"), "file")


def test_an_agent_comes_from_a_repository_and_gains_a_published_version(bandit, place, shell):
    assert asyncrl.list_agents(bandit) == ["pusher"]
    agent = asyncrl.get_agent(bandit, "pusher")
    assert (agent.list_versions(), agent.list_hyperparameters()) == (
        ["left"],
        {"push-to": 0, "lr": 1e-3},
    )
    for use in (agent.enable_version, agent.train, agent.get_environment):
        with pytest.raises(asyncrl.ConfigError, match="trust=True"):
            use()
    agent = asyncrl.get_agent(bandit, "pusher", registry=place, trust=True)
    with agent.get_environment() as env:
        obs, _ = env.reset(seed=0)
        assert agent.enable_version("left").act(obs) == 0 and env.step(0)[1] == 1
    agent.train(push_to=1)
    agent.publish("right")
    assert agent.list_versions() == ["left", "right"] and asyncrl.list_agents(place) == ["pusher"]
    bandit.rename("gone")
    shell.env["ASYNCRL_HOME"] += "/colleague"
    line = (
        f"asyncrl.get_agent('{place}', 'pusher', trust=True).enable_version('right').act([0] * 4)"
    )
    assert shell(sys.executable, "-c", f"import asyncrl; print({line})").stdout == "1\n"
    assert not list(shell.temp.glob("asyncrl-*"))


def test_a_run_of_ours_is_an_agent_too(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asyncrl.publish(run := train(env="cartpole"), "runs.yaml", version="pole:1")
    agent = asyncrl.get_agent("runs.yaml", "pole").enable_version(1)
    obs, _ = agent.get_environment().reset(seed=0)
    assert agent.act(obs) == asyncrl.load(run).act(obs)
    assert agent.list_hyperparameters()["epochs"] == 1
    assert agent.train(epochs=2).config["algo"]["epochs"] == 2
    with pytest.raises(asyncrl.ConfigError, match="no version 2"):
        agent.enable_version("2")


def test_a_repositorys_process_ends_with_the_command_that_started_it(tmp_path, shell):
    script = (
        "import subprocess, time\nsubprocess.Popen(['sleep', '300'])\nprint('on')\ntime.sleep(300)"
    )
    sharing.commit(tmp_path / "repo", {"wait.py": script})
    process = shell.start("asyncrl", "repo", "run", "repo", "wait.py", "--trust")
    assert process.stdout.readline() == "on\n"
    family = process.children(recursive=True)
    process.kill()
    assert len(family) == 2
    shell.wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family), 10)


LAKE = """import gymnasium, sys
env = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=7)
for steps in (2, 7):
    env.reset()
    for _ in range(steps):
        env.step(0)
print(sys.argv[1:])
def load(file):
    return lambda obs: 0
"""


def test_a_variant_of_an_env_is_recorded_and_evaluated_as_that_variant(tmp_path, shell):
    listed = "components: {lake: {script: lake.py, load: lake.load}}"
    sharing.commit(tmp_path / "repo", {"lake.py": LAKE, "components.yaml": listed})
    words = "repo", "run", "repo", "lake", "007", "v=1.10", "run.dir=run", "--trust"
    assert "['007', '--v', '1.10']" in shell("asyncrl", *words).stdout
    run = asyncrl.Run(tmp_path / "run")
    assert (run.summary["env_steps"], run.summary["episodes"]) == (9, 1), "One was abandoned."
    assert asyncrl.evaluate(run, 20, trust=True)["lengths"] == [7] * 20
    for each in (run, *run.evaluations):
        board = json.loads((each.dir / "run.json").read_text())["env"]
        assert board == "FrozenLake-v1 (is_slippery=False max_steps=7)"
    assert "finished, step 9" in shell("asyncrl", "status", "run").stdout


def test_an_agent_takes_a_hyperparameter_by_the_same_name_each_time(bandit):
    agent = asyncrl.get_agent(bandit, "pusher", trust=True)
    agent.train(push_to=1)
    agent.train(push_to=0)
    assert agent.list_hyperparameters() == {"push-to": 0, "lr": 1e-3}


def test_an_object_is_saved_in_a_folder_that_the_repository_lacks(bandit, tmp_path):
    listed = "components: {it: {class: pusher.Pusher, file: out/agent.pkl}}"
    (tmp_path / "own.yaml").write_text(listed)
    repo = asyncrl.Repo(bandit, components="own.yaml", trust=True)
    (tmp_path / "mine").mkdir()
    with pytest.raises(asyncrl.ConfigError, match="has no method"):
        repo.build("it").call("trian", run={"dir": "mine"})
    assert not list((tmp_path / "mine").iterdir())
    assert (repo.build("it").call("train", 1).dir / "files/out/agent.pkl").exists()


def test_only_an_agent_that_can_be_enabled_becomes_a_version(bandit, capsys):
    (bandit / "components.yaml").write_text(TYPED.replace("agent.json", "agnet.json"))
    with pytest.warns(UserWarning, match="once it is committed"):
        repo = asyncrl.Repo(bandit, trust=True)
    with pytest.raises(asyncrl.PartFailed):
        repo.run("pusher", fail=True, run={"dir": "failed"})
    misnamed = asyncrl.Repo(bandit, components=bandit / "components.yaml", trust=True).run("pusher")
    assert "left no agnet.json" in capsys.readouterr().err
    for run, version, message in [
        ("failed", "pusher:1", "status is failed"),
        (misnamed, "pusher:1", r"left no agnet\.json"),
        (repo.run("pusher"), "pusher:left", "already a version in its repository"),
    ]:
        with pytest.raises(asyncrl.ConfigError, match=message):
            asyncrl.publish(run, "agents.yaml", version=version)


def test_a_component_has_its_envs_arguments_and_its_scripts_spelling_of_flags(bandit, tmp_path):
    listed = TYPED.replace("push-to: 0", "fail: false") + "    env_kwargs: {max_episode_steps: 1}\n"
    (tmp_path / "own.yaml").write_text(listed)
    agent = asyncrl.get_agent(asyncrl.Repo(bandit, components="own.yaml", trust=True), "pusher")
    with agent.get_environment() as env:
        env.reset()
        assert env.step(0)[3]
    agent.train(push_to=1)
    assert agent.act([0] * 4) == 1

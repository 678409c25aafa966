"""What is given to a repository's code reaches it, or is refused."""

import pytest

import asyncrl
from tests import sharing

FILES = {
    "components.yaml": "components:\n  agent:\n    class: agent.Agent\n    arguments: {size: 1}\n",
    "agent.py": (
        "class Agent:\n"
        "    def __init__(self, size): self.size = size\n"
        "    def learn(self, steps=1): return self.size * steps\n"
        "    def predict(self, obs, state=None): return state or 0, (state or 0) + 1\n"
    ),
    "go.py": (
        "import argparse\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--use-noise', type=lambda x: x == 'yes', default=True)\n"
        "parser.add_argument('--quick', action='store_true')\n"
        "parser.parse_args()\n"
    ),
}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharing.commit(tmp_path / "repo", FILES)
    return asyncrl.Repo("repo", trust=True, quiet=True)


def test_a_position_wins_over_a_listed_default_and_is_refused_beside_its_own_name(repo):
    run = repo.build("agent", 2).call("learn", 3)
    assert run.summary["result"] == 6
    with pytest.raises(asyncrl.ConfigError, match="multiple values for argument 'size'"):
        repo.build("agent", 2, size=5).call("learn")
    with pytest.raises(asyncrl.ConfigError, match="multiple values for argument 'steps'"):
        repo.build("agent").call("learn", 3, steps=4)
    with pytest.raises(asyncrl.ConfigError, match="multiple values for argument 'size'"):
        asyncrl.rerun(run, trust=True, component={"arguments": {"size": 5}})


def test_false_is_refused_for_a_flag_that_takes_a_value(repo):
    assert repo.run("go.py", quick=False).summary["status"] == "finished"
    with pytest.raises(asyncrl.ConfigError, match="--use-noise is no switch"):
        repo.run("go.py", use_noise=False)


def test_predict_gets_back_its_state_until_the_episode_ends(repo):
    run = repo.build("agent").call("learn")
    asyncrl.publish(run, "runs.yaml", version="agent:v1")
    agent = asyncrl.get_agent("runs.yaml", "agent", trust=True).enable_version()
    assert [agent.act([0.0]) for _ in range(3)] == [0, 1, 2]
    agent.reset()
    assert agent.act([0.0]) == 0

"""Repositories, registries and published runs for the tests."""

import hashlib
import json
import subprocess
import tarfile
from pathlib import Path

from asyncrl.runs.record import Artifact, Outcome, Record

TOKEN = "the-test-token"

MAZE = {
    "maze.py": """
import pathlib, gymnasium, numpy as np, asyncrl
from prizes.table import prize

class Maze(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, login=""):
        self.size = int((pathlib.Path(__file__).parent / "maps/size.txt").read_text())
    def reset(self, *, seed=None, options=None):
        self.left = self.size
        return np.zeros(1, np.float32), {}
    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), prize(), not self.left, False, {}

class Walk(asyncrl.Loop):
    pass
""",
    "prizes/__init__.py": "",
    "prizes/table.py": "def prize():\n    return 2.0\n",
    "maps/size.txt": "3",
    "unrelated.py": "PASSWORD = 'not for publishing'\n",
}
"""An episode's return is 6."""

BANDIT = {
    "train.py": '''"""Finds the best constant push."""
import argparse, json, gymnasium
parser = argparse.ArgumentParser()
parser.add_argument("--push-to", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.5)
parser.add_argument("--fail", action="store_true")
arguments = parser.parse_args()
assert not arguments.fail, "told to fail"
env = gymnasium.make("CartPole-v1", max_episode_steps=5)
for episode in range(4):
    env.reset(seed=episode)
    while not any(env.step(arguments.push_to)[2:4]):
        pass
json.dump(vars(arguments), open("agent.json", "w"))
''',
    "pusher.py": """import json
class Pusher:
    def __init__(self, push_to=0, **_):
        self.push_to = push_to
    def act(self, obs):
        return self.push_to
    def train(self, more):
        self.push_to += more
        return self.push_to
def load(file):
    return Pusher(**json.load(open(file)))
""",
    "weights/left.json": '{"push_to": 0}',
    "components.yaml": """components:
  pusher:
    script: train.py
    arguments:
      push-to: 0
      lr: 1e-3
    env: CartPole-v1
    file: agent.json
    load: pusher.load
    versions:
      left: weights/left.json
""",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


def commit(folder, files=None):
    write(folder, files or {})
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        git(folder, *words)
    return git(folder, "rev-parse", "HEAD")


def serve(shell, *words):
    """The server's process, and its URL."""
    shell.env["ASYNCRL_TOKEN"] = TOKEN
    process = shell.start("asyncrl", "registry", "serve", "--port", "0", *words)
    return process, process.stdout.readline().split()[-1]


def unpack(name):
    """A fixture, into the current folder. Gives what the code that stored it made of its runs."""
    with tarfile.open(Path(__file__).parent / f"fixtures/{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


class Made:
    """A source of made-up runs."""

    def __init__(self):
        self.blobs = {}

    def run(self, number, files=None, score=1.0, **fields):
        files = {"config.yaml": b"seed: 0\n", "summary.json": b'{"format": 1}'} | (files or {})
        artifacts = {k: Artifact(hashlib.sha256(x).hexdigest(), len(x)) for k, x in files.items()}
        self.blobs |= {artifacts[name]: x for name, x in files.items()}
        own = {"kind": "training", "name": "made", "library": "asyncrl", "env": "Env-v0"}
        own |= {"created": f"2026-01-01T00:00:00.{number:06d}+00:00"}
        outcome = Outcome("finished", score)
        return Record(id=f"a{number:015x}", outcome=outcome, artifacts=artifacts, **own | fields)

    def read(self, artifact):
        yield self.blobs[artifact]

import json
import os
import signal
import sys

import pexpect
import psutil
import pytest

import asyncrl

TRAIN = "asyncrl", "train", "env=cartpole"


def test_train_eval_and_resume_with_code_from_the_current_folder(shell, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.probes import Counter\n"
        "class Chatty(Counter):\n"
        "    def close(self):\n"
        "        print('goodbye')\n"
    )
    env = "env.factory=mine.Chatty", "+env.kwargs.length=5"
    out = shell("asyncrl", "train", *env, "stop.steps=2e3", "run.dir=my run").stdout
    assert "inference=local (auto)" in out
    assert "step 1,024/2,000  return 5" in out
    assert "\x1b" not in out
    assert "goodbye" in (tmp_path / "my run/logs/actor-0.log").read_text()
    result = json.loads(shell("asyncrl", "eval", "my run", "--episodes", "3", "--json").stdout)
    assert (result["episodes"], result["return_mean"], result["returns"]) == (3, 5, [5, 5, 5])
    (tmp_path / "my run").rename(tmp_path / "moved")
    shell("asyncrl", "resume", "moved", "stop.steps=4_000")
    assert asyncrl.Run(tmp_path / "moved").summary["env_steps"] == 4096


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train env=cartpole algo.gama=1", "Did you mean algo.gamma?"),
        ("trian", "Did you mean train?"),
        ("train --multi-run", "Did you mean --multirun?"),
        ("eval nowhere", "nowhere is not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(shell, tmp_path, words, message):
    (line,) = shell("asyncrl", *words.split(), code=2).stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir()) + list(shell.temp.iterdir())


@pytest.mark.slow
def test_a_sweep_runs_every_trial_even_if_one_fails(shell, tmp_path):
    (tmp_path / "conf/env").mkdir(parents=True)
    (tmp_path / "conf/env/faulty.yaml").write_text("factory: tests.probes.Faulty\n")
    words = "-m --config-dir conf env=faulty +env.kwargs.fault=raise,none seed=1,2 stop.steps=1"
    result = shell("asyncrl", "train", *words.split(), "run.dir=sweep", "faults.restarts=0", code=1)
    assert "2 of 4 trials failed" in result.stderr
    runs = [asyncrl.Run(tmp_path / "sweep" / str(number)) for number in range(4)]
    assert [(run.config["seed"], run.summary["status"]) for run in runs] == [
        (1, "failed"),
        (2, "failed"),
        (1, "finished"),
        (2, "finished"),
    ]


def start_training(shell, *words):
    """A live run that has trained on something, and all of its processes."""
    process = shell.start(
        *TRAIN, "stop.steps=1e9", "compile=false", "run.dir=run", "actors.processes=2", *words
    )
    while not process.stdout.readline().startswith("step"):
        assert process.poll() is None
    return process, process.children(recursive=True)


def assert_nothing_is_left(shell, processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    shell.wait_until(lambda: all(map(gone, processes)) and not list(shell.temp.iterdir()), 10)


@pytest.mark.parametrize(
    ("number", "setting"),
    [
        (signal.SIGINT, "inference=server"),
        (signal.SIGINT, "launcher=inline"),
        (signal.SIGTERM, "inference=local"),
    ],
)
def test_ctrl_c_saves_says_one_thing_and_leaves_nothing(shell, tmp_path, number, setting):
    process, children = start_training(shell, setting)
    os.killpg(process.pid, number)
    (message,) = process.communicate()[1].splitlines()
    assert_nothing_is_left(shell, children)
    run = asyncrl.Run(tmp_path / "run")
    steps = run.summary["env_steps"]
    assert (process.returncode, run.summary["status"]) == (130, "interrupted")
    assert message == f"Interrupted. Saved at step {steps:,}. To go on: asyncrl resume {run.dir}"
    assert asyncrl.evaluate(run, 1)["env_steps"] == steps > 0


def test_ctrl_c_during_start_up_leaves_nothing(shell):
    process = shell.start(*TRAIN)
    shell.wait_until(process.children)
    children = process.children()
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate()[1] == "Interrupted.\n"
    assert_nothing_is_left(shell, children)


@pytest.mark.slow
def test_killing_the_parent_alone_leaves_nothing_and_the_run_resumes(shell, tmp_path):
    process, children = start_training(shell)
    assert len(children) == 5  # The forkserver, two actors, the evaluator and the learner.
    assert "still being trained" in shell("asyncrl", "resume", "run", code=2).stderr
    process.kill()
    assert_nothing_is_left(shell, children)
    run = asyncrl.Run(tmp_path / "run")
    shell("asyncrl", "resume", "run", f"stop.steps={run.summary['env_steps'] + 1}")
    steps = [row["env_steps"] for row in run.metrics]
    assert steps == sorted(set(steps))
    assert run.summary["status"] == "finished"


def test_with_no_budget_a_killed_part_ends_the_run_by_name(shell):
    process, children = start_training(shell, "faults.restarts=0")
    max(children, key=lambda child: child.pid).kill()
    assert "learner was killed by signal 9" in process.communicate()[1]
    assert process.returncode == 1
    assert_nothing_is_left(shell, children)


def test_a_breakpoint_works_in_a_loop_and_in_a_loss_when_inline(shell, tmp_path):
    (tmp_path / "paused.py").write_text(
        "import asyncrl\n"
        "class Loop(asyncrl.Loop):\n"
        "    async def run_episode(self):\n"
        "        if self.index == 3 and not hasattr(self, 'paused'):\n"
        "            self.paused = breakpoint()\n"
        "        await super().run_episode()\n"
        "class PPO(asyncrl.PPO):\n"
        "    def loss(self, model, batch):\n"
        "        if not self.updates:\n"
        "            breakpoint()\n"
        "        return super().loss(model, batch)\n"
    )
    words = "launcher=inline loop=paused.Loop algo=paused.PPO algo.minibatch_size=8 stop.steps=1"
    typed = "p 'loop', self.index\nc\np 'loss', len(batch.reward)\nc\n"
    out = shell(*TRAIN, *words.split(), stdin=typed).stdout
    assert "('loop', 3)" in out
    assert "('loss', 8)" in out


def test_a_terminal_gets_the_live_display(shell):
    words = ["-m", *TRAIN, "stop.steps=2e4", "run.log_seconds=0"]
    env = shell.env | {"TERM": "xterm", "LANG": "C.UTF-8"}
    terminal = pexpect.spawn(sys.executable, words, cwd=shell.folder, env=env, encoding="utf-8")
    screen = terminal.read()
    assert terminal.wait() == 0
    for part in ("█", "━", "steps/s", " left", "Limited by"):
        assert part in screen

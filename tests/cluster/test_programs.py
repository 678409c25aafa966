"""A user's Program on the real cluster of scripts/local_slurm: `make test-cluster`."""

import json
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

BESIDE = """
import asyncio, os, pathlib

def node():
    return os.environ.get("SLURM_PROCID")

async def wait(total):
    await total.add(1)
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.rename("pid", "started")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(1)  # A node that did not wait for this one would have gone by now.
        print("cleaned up at", await total.add(1))
        return "no result"
"""

START = """
import asyncio, dataclasses, json, os, sys, time
import asyncrl, beside

class Total(asyncrl.Remote):
    value = 0

    @asyncrl.remote
    def add(self, amount):
        self.value += amount
        return self.value

    @asyncrl.remote
    def node(self):
        return beside.node()

program = asyncrl.Program()
total = program.serve("total", Total)
"""

WAITING = 'program.spawn("waiter", beside.wait, total)\n'
ON_TWO_NODES = 'program.run("slurm", slurm={"nodes": 2})\n'


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


@pytest.fixture
def script(shell, tmp_path):
    """Gives the command of a script in another folder, beside a module that it imports."""

    def write(text):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/beside.py").write_text(BESIDE)
        (tmp_path / "code/main.py").write_text(START + textwrap.dedent(text))
        return sys.executable, "code/main.py"

    yield write
    left = queue()
    subprocess.run(["scancel", "--me"], check=True)
    assert not left
    shell.wait_until(lambda: not [x for x in processes() if "asyncrl.launch.forkserver" in x])


def processes():
    return [" ".join(x.info["cmdline"] or []) for x in psutil.process_iter(["cmdline"])]


def start_waiting(shell, command):
    process = shell.start(*command)
    shell.wait_until(lambda: (shell.folder / "started").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def test_a_program_gives_the_same_results_and_output_as_on_one_machine(shell, script, tmp_path):
    text = """
    @dataclasses.dataclass
    class Sum:
        value: int

    async def work(total):
        print("working")
        return Sum(await total.add(5)), "torch" in sys.modules

    program.spawn("workers", work, total)
    assert program.run("slurm") == program.run("local") == {"workers": [(Sum(5), False)]}
    """
    assert shell(*script(text)).stdout == "working\nworking\n"
    assert [path.name for path in tmp_path.iterdir()] == ["code"]


def test_parts_spread_over_two_nodes_and_serve_until_the_last_function_returns(shell, script):
    text = """
    async def work(total, replica):
        if beside.node() == "0":
            while await total.add(0) == 0:
                await asyncio.sleep(0.05)
            await asyncio.sleep(1)  # The function on the object's own node has returned by now.
        await total.add(1)
        return beside.node(), await total.node(), os.environ["SLURM_CPUS_PER_TASK"]

    program.spawn("workers", work, total, replicas=3)
    program.pin("total", 1)
    os.mkdir("shared")
    results = program.run("slurm", slurm={"nodes": 2}, folder="shared", interface="lo")
    print(json.dumps(results["workers"]))
    """
    assert json.loads(shell(*script(text)).stdout) == [[node, "1", "2"] for node in "001"]


def test_a_failure_is_raised_with_its_traceback_and_stops_a_busy_part_elsewhere(shell, script):
    text = """
    def fail():
        raise KeyError("no such level")

    program.spawn("failing", fail)
    program.spawn("busy", lambda: time.sleep(600))
    """
    error = shell(*script(textwrap.dedent(text) + ON_TWO_NODES), code=1).stderr
    assert "PartFailed: failing-0 failed" in error and "in fail\nKeyError: 'no such level'" in error


def test_ctrl_c_lets_a_function_call_another_node_as_it_cleans_up(shell, script):
    process = start_waiting(shell, script(WAITING + ON_TWO_NODES))
    process.send_signal(signal.SIGINT)
    output, error = process.communicate()
    assert output == "cleaned up at 2\n" and error.endswith("KeyboardInterrupt\n")


def test_ctrl_c_takes_a_waiting_job_out_of_the_queue(shell, script):
    later = 'program.run("slurm", slurm={"options": {"begin": "now+3600"}})'
    process = shell.start(*script(WAITING + later))
    assert "Submitted the program as job" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n")


def test_the_warning_before_the_time_limit_ends_a_program_in_order(shell, script):
    process = start_waiting(shell, script(WAITING + ON_TWO_NODES))
    shell("scancel", "--signal=USR2", *queue())
    output, error = process.communicate()
    assert output == "cleaned up at 2\n"
    assert "PartFailed" in error and "time limit is near. Raise slurm.minutes" in error


def test_a_preempted_program_fails_and_is_not_run_again(shell, script):
    process = start_waiting(shell, script(WAITING + ON_TWO_NODES))
    urgent = "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wait"
    shell("sbatch", *urgent, "--wrap=true")
    output, error = process.communicate()
    assert output == "cleaned up at 2\n" and "ended before the program did" in error
    shell.wait_until(lambda: not queue())


def test_a_lost_node_fails_the_program(shell, script):
    process = start_waiting(shell, script(WAITING + ON_TWO_NODES))
    shell("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    shell("scontrol", "update", "nodename=node2", "state=resume")
    error = process.communicate()[1]
    assert "PartFailed" in error and "lost a node" in error


def test_a_killed_task_fails_the_program(shell, script, tmp_path):
    process = start_waiting(shell, script(WAITING + ON_TWO_NODES))
    waiter = psutil.Process(int((tmp_path / "started").read_text()))
    waiter.parent().parent().kill()  # The node's task, above the forkserver.
    error = process.communicate()[1]
    assert "PartFailed" in error and "task 1: Killed" in error


def test_a_job_ends_by_itself_if_its_caller_is_killed(shell, script):
    impatient = "import asyncrl.launch.slurm_program as x; x.SILENCE_SECONDS = 5\n"
    start_waiting(shell, script(WAITING + impatient + ON_TWO_NODES)).kill()
    shell.wait_until(lambda: not queue())


def test_a_folder_that_the_nodes_cannot_see_is_explained(shell, script):
    command = " ".join(script(WAITING + 'program.run("slurm", folder="private")'))
    hidden = f"mkdir private && mount -t tmpfs none private && {command}"
    assert "nodes cannot see" in shell("unshare", "--mount", "sh", "-c", hidden, code=1).stderr


def test_a_partition_that_slurm_rejects_is_refused(shell, script):
    command = script(WAITING + 'program.run("slurm", slurm={"partition": "gpu"})')
    assert "The partitions are: main, cpu" in shell(*command, code=1).stderr

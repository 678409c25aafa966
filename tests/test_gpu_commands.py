"""`make wheels`, `make test-gpu` and `make bench-gpu`, as far as they can run with no GPU."""

import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ROOT / "scripts/bench", ROOT / "scripts/gpu"
SUBCLASS, STOCK, ENVS = "asyncrl, subclass", "asyncrl, stock", "the envs alone"
PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture
def script(monkeypatch):
    """Imports a script, whose name is too common to leave on the path."""
    for folder in FOLDERS:
        monkeypatch.syspath_prepend(folder)
    yield __import__
    for file in (file for folder in FOLDERS for file in folder.glob("*.py")):
        sys.modules.pop(file.stem, None)


def make_wheel(folder, name, *needs, version="1.0", files=None):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = (files or {f"{name}.py": "carried = True"}) | {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {x}\n" for x in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(wheel := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


@pytest.mark.parametrize(
    ("freeze", "python", "expected"),
    [
        ("", "3.12", {"app", "lib", "deep"}),
        ("", "3.11", {"app", "lib", "deep", "backport"}),
        ("# A comment\n-e /a/checkout\nLib==2.5\n", "3.12", {"app"}),
        ("lib @ file:///lib.whl", "3.12", {"app"}),
        ("lib==1.9\ndeep==1", "3.12", {"app", "lib"}),
    ],
)
def test_wheels_are_those_that_the_machine_lacks(script, tmp_path, freeze, python, expected):
    wheels = script("wheels")
    needs = "lib>=2", "torch", "matplotlib", "backport; python_version<'3.12'", "x; extra=='docs'"
    registry = {"app": needs, "lib": ["deep"], "deep": [], "backport": []}
    (file := tmp_path / "freeze.txt").write_text(freeze)

    def fetch(names):
        return [make_wheel(tmp_path, name, *registry[name]) for name in names]

    assert set(wheels.lacking(["app"], wheels.read_versions(file), python, fetch)) == expected


def test_a_package_with_no_pin_is_refused_by_name(script, tmp_path):
    with pytest.raises(SystemExit, match="unheard-of must be pinned"):
        script("wheels").download({"unheard-of", "rich"}, tmp_path, "3.12", "x86_64")


def test_wheels_over_the_limit_are_refused_with_the_largest_named(script, tmp_path):
    for name, size in ("small", 400_000), ("large", 700_000):
        (tmp_path / f"{name}-1.0.whl").write_bytes(bytes(size))
    assert script("wheels").check_size(tmp_path, 2) == pytest.approx(1.1)
    with pytest.raises(SystemExit, match=r"take 1\.1 MB.*are large 0\.7, small 0\.4"):
        script("wheels").check_size(tmp_path, 1)


def test_a_cut_envpool_imports_only_the_families_that_it_keeps(script, tmp_path):
    files = {f"envpool/{x}/registration.py": f"print({x!r})" for x in ("atari", "classic_control")}
    files |= {"envpool/__init__.py": "import envpool.entry", "envpool/procgen/big.so": ""}
    files |= {"envpool/entry.py": "import envpool.procgen.registration"}
    script("cut_wheels").cut(wheel := make_wheel(tmp_path, "envpool", files=files))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", "import envpool"], cwd=tmp_path)
    assert output.split() == [b"atari", b"classic_control"]
    assert not (tmp_path / "envpool/procgen").exists()


def test_wheels_for_another_python_are_refused_before_installing(script, tmp_path):
    (tmp_path / "requirements.txt").write_text("# Python 3.4\n")
    with pytest.raises(SystemExit, match=f"is for Python 3.4.*WHEELS_PYTHON={PYTHON}"):
        script("offline").install(tmp_path, tmp_path / "site-packages")
    assert not (tmp_path / "site-packages").exists()


@pytest.mark.slow
def test_an_offline_install_adds_the_checkout_and_only_what_is_lacking(script, tmp_path):
    for name, version in ("lacking", "1.0"), ("psutil", "1.0"), ("iniconfig", "99"):
        make_wheel(tmp_path, name, version=version)
    lines = f"# Python {PYTHON}\nlacking\npsutil>=1\niniconfig>=99\n"
    (tmp_path / "requirements.txt").write_text(lines)
    variables = script("offline").install(tmp_path, site := tmp_path / "site-packages")
    code = (
        "import lacking, iniconfig, psutil, shutil, asyncrl.configs; "
        "print(lacking.carried, iniconfig.carried, hasattr(psutil, 'carried'), "
        "shutil.which('asyncrl'), asyncrl.configs.__file__)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    found = f"True True False {site / 'bin/asyncrl'} {ROOT.resolve() / 'configs/__init__.py'}"
    assert output.strip() == found


@pytest.mark.slow
def test_a_deadline_keeps_the_results_so_far_and_names_the_tests_not_run(tmp_path):
    (tmp_path / "test_some.py").write_text(
        textwrap.dedent("""
            import os, pathlib, time, pytest
            pytestmark = pytest.mark.gpu
            def test_passes(): pass
            def test_fails(): assert 1 == 2
            def test_hangs(): pathlib.Path("pid").write_text(str(os.getpid())); time.sleep(600)
            def test_later(): pass
        """)
    )
    command = [sys.executable, ROOT / "scripts/gpu/run_tests.py", "--results=.", "--seconds=20"]
    result = subprocess.run(
        [*command, "test_some.py", "-n1"], cwd=tmp_path, capture_output=True, text=True
    )
    _, *rows = map(json.loads, (tmp_path / "tests.jsonl").read_text().splitlines())
    outcomes = {row["test"].partition("::test_")[2]: row["outcome"] for row in rows}
    expected = {"passes": "passed", "fails": "failed", "hangs": "not run", "later": "not run"}
    assert (result.returncode, outcomes) == (1, expected)
    assert "assert 1 == 2" in rows[1]["details"]
    assert "NOT RUN test_some.py::test_later" in result.stdout
    assert has_ended(int((tmp_path / "pid").read_text()))


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 30)[1]
    except psutil.NoSuchProcess:
        return True


SIDE = """
import itertools, os, subprocess, sys, time
sys.path.append(os.getcwd())
from job import Job, Recorder
job = Job.given()
if job.env == "raises":
    raise RuntimeError("no such env")
recorder = Recorder(job)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open(job.script, "w") as file:
    file.write(f"{os.getpid()} {child.pid}")
for steps in itertools.count(1):
    time.sleep(600 if job.env == "hangs" else 0.01)
    recorder.trained(steps)
"""


def entrant_of(script, folder, env):
    """A side with a child in a session of its own. The file named `env` gets their ids."""
    (folder / "side.py").write_text(SIDE)
    job = script("job").Job(env=env, script=str(folder / env))
    return script("turns").Entrant(job, str(folder / "side.py"))


def test_a_side_runs_only_in_its_turns_and_leaves_no_process(script, tmp_path, shell):
    side = script("turns").Running(entrant_of(script, tmp_path, "steps"))
    try:
        shell.wait_until(side.pause_if_warm)
        family = [psutil.Process(int(x)) for x in (tmp_path / "steps").read_text().split()]
        steps = [side.steps]
        for _ in range(2):
            shell.wait_until(lambda: all(x.status() == psutil.STATUS_STOPPED for x in family))
            run = side.turn(0.2, timeout=60)
            assert run["timed"] >= 0.2
            assert 0 < run["steps_per_second"] * run["timed"] < run["steps"] - steps[-1]
            steps.append(run["steps"])
    finally:
        side.close()
    assert all(has_ended(x.pid) for x in family)


def test_no_side_stays_paused_if_the_benchmark_is_killed(script, tmp_path, shell):
    entrant = entrant_of(script, tmp_path, "steps")
    code = f"""
        import os, signal, sys, time
        sys.path.append({str(FOLDERS[0])!r})
        from turns import Entrant, Job, Running
        side = Running({entrant!r})
        while not side.pause_if_warm():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    shell(sys.executable, "-c", textwrap.dedent(code), code=-9)
    side, child = map(int, (tmp_path / "steps").read_text().split())
    try:
        assert has_ended(side)
        shell.wait_until(lambda: psutil.Process(child).status() != psutil.STATUS_STOPPED)
    finally:
        psutil.Process(child).kill()


def test_sides_that_fail_hang_or_get_no_turn_are_named_and_cost_no_other_its_result(
    script, tmp_path
):
    kinds = {SUBCLASS: "steps", STOCK: "raises", "LeanRL": "hangs"}
    entrants = {("gpu-pong", side): entrant_of(script, tmp_path, x) for side, x in kinds.items()}
    report = script("gpu_report").Report(tmp_path, ["gpu-pong"], "a test", rehearsal=True)
    script("gpu").Contest(report, 7).run(entrants, dict.fromkeys(entrants, 4), window=0.1)
    runs = json.loads((tmp_path / "bench.json").read_text())["gpu-pong"]["runs"]
    assert runs[SUBCLASS][0]["steps_per_second"] > 0
    assert runs[SUBCLASS][-1] == {"failed": "not run: no time was left for turn 4"}
    assert runs[STOCK] == [{"failed": "RuntimeError: no such env"}]
    assert runs["LeanRL"] == [{"failed": "had not warmed up after 4 s and 0 steps"}]
    assert [report.is_sound(*key) for key in entrants] == [True, False, False]
    assert f"{ENVS}: not timed" in (tmp_path / "bench.md").read_text()
    assert "Traceback" in (tmp_path / "bench.log").read_text()


def reported(script, folder, name, speeds, rehearsal=False):
    report = script("gpu_report").Report(folder, [name], "a test", rehearsal)
    for side, speed in speeds.items():
        report.add(name, side, {"steps_per_second": speed, "timed": 9.0, "warm_up": 1.0})
    return (folder / "bench.md").read_text()


@pytest.mark.parametrize(
    ("name", "others", "verdict"),
    [
        ("gpu-sac", {"SBX": 200}, "1.50 times SBX. The must of 2 is **missed**"),
        ("gpu-sac", {"SBX": 50}, "3.00 times LeanRL. The must of 2 is met"),
        ("gpu-sac", {}, "The must of 2 is open without SBX, and the aim of 4 is **missed**"),
        ("gpu-pong", {"LeanRL": 200, ENVS: 310}, "1.2 is met, and the aim of 2 is **missed**"),
        ("gpu-pong-wide", {"LeanRL": 200, ENVS: 310}, "1.2 is met, and the aim of 2 is met"),
        ("gpu-pong-wide", {"LeanRL": 200, ENVS: 400}, "1.2 is met, and the aim of 2 is **missed**"),
    ],
)
def test_targets_are_ratios_to_the_peers_of_the_same_run(script, tmp_path, name, others, verdict):
    assert verdict in reported(script, tmp_path, name, {SUBCLASS: 300, "LeanRL": 100} | others)


def test_a_gpus_results_join_the_stored_ones_unless_they_are_a_rehearsals(
    script, tmp_path, monkeypatch
):
    run, published = script("run"), []
    monkeypatch.setattr(run, "publish", published.append)
    arguments = ["--add", str(tmp_path / "bench.json")]
    reported(script, tmp_path, "gpu-pong", {SUBCLASS: 300}, rehearsal=True)
    with pytest.raises(SystemExit, match="is of a rehearsal"):
        run.main(arguments)
    reported(script, tmp_path, "gpu-pong", {SUBCLASS: 300})
    run.main(arguments)
    (results,) = published
    assert results["gpu-pong"]["runs"][SUBCLASS][0]["steps_per_second"] == 300
    assert "ppo-cartpole" in results


def test_benchmarks_without_a_gpu_fail_and_keep_the_last_results(script, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    (stored := tmp_path / "bench.json").write_text("{}")
    with pytest.raises(SystemExit, match="torch finds no CUDA device"):
        script("gpu").main([f"--results={tmp_path}", "--seconds=60"])
    assert stored.read_text() == "{}"


def test_leanrl_is_found_anywhere_in_its_checkout_and_gets_the_workloads_shape(script, tmp_path):
    gpu, leanrl = script("gpu"), script("peer_leanrl")
    given = gpu.parse(["gpu-pong-wide", "--results=.", "--seconds=9", f"--leanrl={tmp_path}"])
    with pytest.raises(SystemExit, match="has 0 files named ppo_atari"):
        gpu.entrants_of(given)
    (tmp_path / "deep").mkdir()
    (file := tmp_path / "deep" / leanrl.SCRIPTS["ppo"]).touch()
    entrants, _ = gpu.entrants_of(given)
    job = entrants["gpu-pong-wide", "LeanRL"].job
    assert job.script == str(file)
    expected = "--num-envs=128 --num-steps=64 --num-minibatches=4 --compile --cudagraphs"
    assert set(expected.split()) <= set(leanrl.arguments(job))
    ours = entrants["gpu-pong-wide", SUBCLASS].overrides.split()
    assert {"algo.batch_size=8192", "algo.minibatch_size=2048"} <= set(ours)


def test_a_script_loses_only_the_supplied_imports_and_its_patches(script):
    source = "import os, gym\nimport a as wandb\nfrom b import c, d\nCategorical.x = 1\ny = gym.z"
    kept = script("peer_leanrl").adjusted(source, {"gym", "wandb", "d"})
    assert kept == "import os\nfrom b import c\ny = gym.z"


def test_the_old_vector_interface_gives_an_episodes_last_observation_and_return(script):
    import gymnasium

    from tests.probes import Counter

    envs = script("peer_leanrl").OldVectorEnv(
        [lambda: gymnasium.wrappers.RecordEpisodeStatistics(Counter(length=2))]
    )
    envs.reset()
    assert "final_info" not in envs.step([0])[-1]
    obs, _, _, truncated, info = envs.step([0])
    assert (obs[0], truncated[0], info["final_observation"][0]) == (0, True, 2)
    assert [x["episode"]["r"] for x in info["final_info"]] == [2]

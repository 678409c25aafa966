import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import asyncrl
from tests.probes import algorithm_named

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
ALGORITHMS = sorted(path.stem for path in (ROOT / "asyncrl/algorithms").glob("[!_]*.py"))
KINDS = {"on-policy": asyncrl.OnPolicyLearner, "off-policy": asyncrl.OffPolicyLearner}

TESTED_ELSEWHERE = ["tracking.md", "sharing.md", "repositories.md", "tutorials/publishing.md"]
SLURM_TUTORIAL = DOCS / "tutorials/slurm.md"
CANNOT_RUN = [
    r"^(make|pip install|sudo) ",  # It would change the machine, or run these tests again.
    r"^asyncrl join ",  # These two wait for another machine.
    r"LearnerGroup\.follow",
]


def name_of(page):
    return os.path.relpath(page, DOCS).removeprefix("../")


def snippets(page):
    blocks = re.findall(r"(?s)```(python|sh)\n(.*?)```", page.read_text())
    return [x for x in blocks if not any(re.search(rule, x[1], re.M) for rule in CANNOT_RUN)]


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def follow(page, shell, prelude=""):
    """Do what a reader would, from the top. A block that starts with a file's name is saved."""
    shell.env |= {"PYTHONPATH": "", "HOME": str(shell.folder)}
    shell.env.pop("MINARI_DATASETS_PATH", None)
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    for file, _ in links(page):
        if re.search(r"/(examples|scripts)/.*\.py", file):
            shutil.copy(page.parent / file, shell.folder)
    for language, code in snippets(page):
        if language == "python":
            named = re.match(r"# (\w+\.py)\n", code)
            (shell.folder / (named[1] if named else "snippet.py")).write_text(code)
            if named:
                continue
            code = "python snippet.py"
        output = shell("bash", "-e", "-o", "pipefail", "-c", prelude + code, stdin="").stdout
        print(code, output, sep="\n")
        assert output


@pytest.fixture(scope="module")
def stand_ins():
    """Shell functions for `asyncrl` and `python`, which train for about one batch."""
    script = [sys.executable, str(ROOT / "tests/snippets.py")]
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/socket"
        options = {"stdout": subprocess.PIPE, "start_new_session": True}
        with subprocess.Popen([*script, "serve", address], **options) as server:
            try:
                assert server.stdout.readline()
                yield "".join(
                    f'{name}() {{ {shlex.join([*script, name, address])} "$@"; }}\n'
                    for name in ("asyncrl", "python")
                )
            finally:
                os.killpg(server.pid, signal.SIGKILL)


RUNNABLE = [
    page
    for page in PAGES
    if snippets(page) and name_of(page) not in TESTED_ELSEWHERE and page != SLURM_TUTORIAL
]


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
@pytest.mark.slow
def test_the_snippets_of_a_page_run(shell, stand_ins, page):
    follow(page, shell, stand_ins)


@pytest.mark.long
@pytest.mark.parametrize("page", [x for x in RUNNABLE if x.parent.name == "tutorials"], ids=name_of)
def test_a_tutorial_runs_at_full_length(shell, page):
    follow(page, shell)


@pytest.mark.cluster
@pytest.mark.timeout(600)
def test_the_slurm_tutorial_runs(shell):
    assert "slurm-" in os.environ.get("SLURM_CONF", ""), "Run it with make test-cluster."
    follow(SLURM_TUTORIAL, shell)
    shell.wait_until(lambda: not shell("squeue", "--noheader").stdout)
    for folder in ("cluster", "seeds/0", "seeds/1"):
        assert asyncrl.Run(shell.folder / "runs" / folder).summary["status"] == "finished"


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_settings.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run scripts/write_settings.py."


@pytest.mark.parametrize("name", ["migrating", *(f"algorithms/{x}" for x in ALGORITHMS)])
def test_the_settings_that_a_page_names_exist(name):
    pattern = r"`((?:actors|algo|env|eval|learners|model|replay|stop)\.\w+)[`=]"
    named, known = (
        set(re.findall(pattern, (DOCS / f"{x}.md").read_text())) for x in (name, "settings")
    )
    assert named <= known


def documented(section, algorithm):
    """The keys in a table of metrics.md, whose last column says which algorithms have them."""
    text = (DOCS / "metrics.md").read_text().partition(f"## {section}\n")[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| `")]
    cls = algorithm_named(algorithm)
    kinds = {algorithm, *(name for name, base in KINDS.items() if issubclass(cls, base))}
    return {
        key
        for first, _, *who in rows
        if not who or kinds & set(re.findall(r"[\w-]+", who[0].lower()))
        for key in re.findall(r"`(.+?)`", first)
    }


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_metrics_page_lists_just_what_a_run_writes(
    train, replay_train, tmp_path, monkeypatch, request, algorithm
):
    cls = algorithm_named(algorithm)
    env = "CartPole-v1" if algorithm in ("dqn", "pqn") else "Pendulum-v1"
    settings = {"env": {"id": env, "max_steps": 8}, "eval": {"every": 64, "episodes": 1}}
    if algorithm == "alphazero":
        settings |= {"env": {"backend": "openspiel", "id": "tic_tac_toe"}}
        settings |= {"algo": {"simulations": 2}, "actors": {"processes": 1}}
    if issubclass(cls, asyncrl.OfflineLearner):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        asyncrl.record(train(**settings), "data-v0", 1)
        settings |= {"algo": {"dataset": "data-v0"}, "run": {"dir": tmp_path / "clone"}}
        run = asyncrl.train(algorithm, launcher="inline", stop={"steps": 1}, **settings)
    elif issubclass(cls, asyncrl.LanguageLearner):
        settings |= {"env": lambda: asyncrl.prompt_env(["a"], lambda _, reply: len(reply))}
        settings |= {"model": {"pretrained": request.getfixturevalue("tiny")}, "stop": {"steps": 1}}
        settings |= {"algo": {"max_reply_tokens": 2}, "run": {"dir": tmp_path / "run"}}
        run = asyncrl.train(algorithm, launcher="inline", **settings)
    else:
        off_policy = issubclass(cls, asyncrl.OffPolicyLearner)
        run = (replay_train if off_policy else train)(algorithm, **settings)
    sections = ["Progress", "Pace", "The learner", "Evaluation"]
    assert set().union(*run.metrics) == set().union(*(documented(x, algorithm) for x in sections))
    summary = documented("Progress", algorithm) | documented("The summary", algorithm)
    assert set(run.summary) == summary


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in links(page):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.slow
def test_the_site_has_the_api_and_the_examples_and_loads_nothing_from_other_hosts(shell, tmp_path):
    site = tmp_path / "site"
    shell("python", "-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", site)
    api = (site / "api.html").read_text()
    assert [name for name in asyncrl.__all__ if not re.search(rf'<h3 id="\S+\.{name}"', api)] == []
    for path in [*(ROOT / "examples").glob("*.py"), ROOT / "scripts/local_slurm"]:
        assert (site / "source" / path.relative_to(ROOT)).read_text() == path.read_text()
    for page in site.rglob("*.html"):
        assert not re.search(r'<(?!a )\w+ [^>]*(src|href)="(https?:)?//', page.read_text()), page

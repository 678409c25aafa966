"""Tracked runs of a repository's code: a method call or a script, and the evaluation of either."""

import contextlib
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from asyncrl import seeds, settings
from asyncrl.actors.evaluator import EvalConfig
from asyncrl.actors.video import Video, check_can_write
from asyncrl.config.overrides import Override, apply
from asyncrl.config.trust import refusal
from asyncrl.errors import ConfigError
from asyncrl.records import Episode
from asyncrl.registry.repos import components
from asyncrl.registry.repos.checkout import Checkout, HostedEnv, HostedPolicy
from asyncrl.registry.repos.outputs import FILES, has_agent
from asyncrl.runs import Run, provenance, record, tracking
from asyncrl.runs.files import PathLike, absolute, flatten
from asyncrl.runs.folder import locked, new_folder, write_config
from asyncrl.runs.record import Code, Input, Record, env_label
from asyncrl.runs.secrets import hide, reveal

SOURCE = "source.tar.gz"


@dataclass
class _Place:
    dir: str | None = None
    name: str | None = None


@dataclass
class _Job:
    """The config.yaml of a call or a script."""

    repository: str = ""
    commit: str = ""
    name: str = ""
    component: dict[str, Any] = field(default_factory=dict)
    args: list[Any] = field(default_factory=list)
    method_args: list[Any] = field(default_factory=list)
    named: dict[str, list[str]] = field(default_factory=dict)
    """Which of the component's `arguments` and `method_arguments` are not its defaults."""
    venv: bool = False
    requirements: list[str] | None = None
    run: _Place = field(default_factory=_Place)


@dataclass
class _Scoring:
    """The config.yaml of its evaluation."""

    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    seed: int = settings.setting(0, "Of the episodes.", ge=0)
    eval: EvalConfig = field(default_factory=EvalConfig)


def check_trusted(config: dict[str, Any], trust: bool, copy: Path | None = None) -> None:
    if not trust:
        job = settings.build(_Job, config)
        what = [
            f"{k}: {job.component[k]}" for k in ("class", "script", "load") if k in job.component
        ]
        what.append(f"from {copy}, given as" if copy else "from")
        what[-1] += f" {job.repository} at {job.commit}"
        if job.venv:
            what.append(f"pip install {' '.join(job.requirements or ['(its requirements)'])}")
        raise refusal(job.name, what)


def check_run(run: Run, trust: bool) -> None:
    check_trusted(run.config, trust, run.dir / SOURCE)


def env_of(config: dict[str, Any], summary: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The name of the env that a run trained on, and the arguments that its code made it with."""
    name = config["component"].get("env") or summary.get("env")
    known = summary if name == summary.get("env") else config["component"]
    return name, known.get("env_kwargs", {})


def with_named(config: dict[str, Any], changes: Sequence[Override]) -> dict[str, Any]:
    """The config, in which the arguments that those overrides set count as given by name."""
    named = dict(config.get("named", {}))
    for key in flatten(apply({}, changes)):
        if found := re.match(r"component\.((?:method_)?arguments)\.([^.]+)", key):
            named[found[1]] = [*named.get(found[1], []), found[2]]
    return config | {"named": named}


def start(config: dict[str, Any], archive: Path, quiet: bool, inputs: Sequence[Input] = ()) -> Run:
    """The caller has checked for trust."""
    job = settings.build(_Job, reveal(config := hide(settings.plain(config))))
    component = components.component(job.component, job.name)
    if component.cls and not component.method:
        raise ConfigError(f"{job.name} names no method to call. Give one, as with --call learn.")
    library = Path(job.repository.replace(":", "/")).name.removesuffix(".git")
    name = job.run.name or job.name
    existed = job.run.dir and absolute(job.run.dir).exists()
    folder = new_folder(job.run.dir, name)
    kind: record.Kind = "call" if component.cls else "script"
    write_config(folder, config | {"run": {"dir": str(folder), "name": job.run.name}})
    shutil.copyfile(archive, folder / SOURCE)
    label = tracking.Label(kind, name, component.env, inputs, library)
    tracking.begin(folder, label, Code(job.repository, job.commit))
    try:
        with locked(folder), tracking.summarising(folder, name) as summary:
            summary |= hide(_work(job, folder, quiet))
            _relabel(folder, _label(*env_of(vars(job), summary)))
    except ConfigError:
        if not (folder / "metrics.jsonl").exists() and not (folder / FILES).exists():
            shutil.rmtree(folder)  # Nothing was done, so the same folder can be asked for again.
            if existed:
                folder.mkdir()
        raise
    if not has_agent(folder / FILES, job.component):
        print(f"warning: {job.name} left no {component.file}, its `file:`.", file=sys.stderr)
    return Run(folder)


def open_agent(run: Run) -> HostedPolicy:
    if (status := run.summary["status"]) != "finished":
        raise ConfigError(f"{run.dir} holds no agent, because its status is {status}.")
    config = reveal(run.config)
    return HostedPolicy(Checkout(run.dir / SOURCE, config, run.dir / FILES), config["component"])


def evaluate(
    run: Run, changes: Sequence[Override], video: PathLike | None, inputs: Sequence[Input] = ()
) -> tuple[dict[str, Any], Path]:
    """The result, and the folder of the tracked evaluation. The caller has checked for trust."""
    trained = run.head
    name, kwargs = env_of(run.config, run.summary)
    if any(change.key == "env" and change.value != name for change in changes):
        kwargs = {}
    config = settings.build(_Scoring, apply({"env": name, "env_kwargs": kwargs}, changes))
    if not config.env:
        raise ConfigError(f"The env of {run.dir} is not known. Add env=ID.")
    if video is not None:
        check_can_write(absolute(video))
    agent, kwargs = open_agent(run), reveal(config.env_kwargs)
    used = [tracking.as_input(run.dir, "evaluated"), *inputs]
    board = _label(config.env, config.env_kwargs)
    label = tracking.Label("evaluation", trained.name, board, used, trained.library)
    with (
        contextlib.closing(HostedEnv(agent.checkout, config.env, kwargs, video is not None)) as env,
        tracking.side_run(label, hide(settings.plain(config))) as (folder, summary),
    ):
        _note_packages(folder, agent.checkout)
        film = None if video is None else Video(absolute(video), env.metadata.get("render_fps", 30))
        played = [
            _play(agent, env, config, i, None if i else film) for i in range(config.eval.episodes)
        ]
        result = config.eval.summarise(
            [Episode(*x[:2]) for x in played], sum(not x[2] for x in played)
        ) | {"env_steps": trained.outcome.env_steps}
        summary |= result | {"seconds": trained.outcome.seconds}
        if video is not None:
            shutil.copyfile(absolute(video), folder / f"video{Path(video).suffix}")
    return result, folder


def _work(job: _Job, folder: Path, quiet: bool) -> dict[str, Any]:
    checkout = Checkout(folder / SOURCE, vars(job), log=folder / "logs/output.log", quiet=quiet)
    before, metrics = _stamps(checkout.folder), str(folder / "metrics.jsonl")
    try:
        _note_packages(folder, checkout)
        if "class" in job.component:
            return checkout.ask(
                "call", job.component, job.args, job.method_args, metrics, job.named
            )
        declared = components.flags_of(checkout.folder / job.component["script"])
        arguments = components.as_listed(job.component.get("arguments", {}), declared)
        for name in components.as_listed(dict.fromkeys(job.named.get("arguments", ())), declared):
            if arguments.get(name) is False and declared.get(name, False) is not False:
                raise ConfigError(
                    f"{name}=false would only leave the flag out, but --{name} is no switch, so "
                    "the script would use its default. Give the text that it reads as false."
                )
        words = [*map(str, job.args), *_flags(arguments)]
        return checkout.ask("script", job.component, words, metrics)
    finally:
        checkout.stop()
        for path, _ in _stamps(checkout.folder).items() - before.items():
            (folder / FILES / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(checkout.folder / path, folder / FILES / path)
        checkout.close()


def _note_packages(folder: Path, checkout: Checkout) -> None:
    """Those of the other process, which may have an environment of its own."""
    own = record.read(folder, Record)
    own.starts[-1].packages = provenance.packages(checkout.ask("import_path"))
    record.write(folder, own)


def _relabel(folder: Path, env: str | None) -> None:
    record.write(folder, msgspec.structs.replace(record.read(folder, Record), env=env))


def _label(name: str | None, kwargs: dict[str, Any]) -> str | None:
    """As a run of ours on the same variant of the env would have."""
    rest = dict(kwargs)
    limit = rest.pop("max_episode_steps", None)
    return name and env_label({"id": name, "kwargs": rest, "max_steps": limit})


def _flags(arguments: dict[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        flag = name if name.startswith("-") else f"--{name}"
        if isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    stats = {x.relative_to(folder): x.lstat() for x in folder.rglob("*") if not x.is_dir()}
    return {path: (stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()}


def _play(
    agent: HostedPolicy, env: HostedEnv, config: _Scoring, number: int, film: Video | None
) -> tuple[float, int, bool]:
    """Its return and length, and whether the env ended it."""
    agent.reset()
    (obs, _), total, length, done = env.reset(seed=seeds.derive(config.seed, number)), 0.0, 0, False
    try:
        while not done:
            if film:
                film.add(env.render())
            obs, reward, terminated, truncated, _ = env.step(
                agent.act(obs, config.eval.deterministic)
            )
            total, length = total + float(reward), length + 1
            done = terminated or truncated or length == config.eval.max_steps
    finally:
        if film:
            film.close(keep=done)
    return total, length, bool(terminated or truncated)

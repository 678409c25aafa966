"""`asyncrl runs` and `asyncrl ui`: looking at tracked runs."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.cli.tables import plain, print_table
from asyncrl.errors import ConfigError, suggest
from asyncrl.experiments import compare, mlflow_ui
from asyncrl.registry.transfer import open_store
from asyncrl.runs import Run, curves, index, jobs, mlflow, wandb
from asyncrl.runs.files import absolute
from asyncrl.runs.record import Head
from asyncrl.runs.run import heads

_MAIN_PACKAGES = "python", "asyncrl", "torch", "gymnasium", "numpy"


def run_runs_list(arguments: Namespace) -> None:
    if arguments.limit < 1:
        raise ConfigError(f"--limit {arguments.limit} must be at least 1.")
    found: list[tuple[Head, Any]]
    if arguments.source:
        found = [(head, None) for head in open_store(arguments.source).heads(arguments.limit + 1)]
    else:
        found = heads(_search(arguments.folder) if arguments.folder else None)
        for head, folder in found if arguments.folder else ():
            index.add(folder, head.id)
    shown = found[: arguments.limit]
    if arguments.json:
        _print_json(
            [msgspec.to_builtins(x) | {"dir": folder and str(folder)} for x, folder in shown]
        )
        return
    names = ["id", "kind", "name", "status", "steps", "score"]
    rows = [
        [x.id, x.kind, x.name, x.outcome.status, x.outcome.env_steps, x.outcome.return_mean]
        + ([" ".join(x.versions)] if arguments.source else [_short(folder)])
        for x, folder in shown
    ]
    print_table([*names, "versions" if arguments.source else "folder"], rows)
    if len(found) > len(shown):
        print(f"These are the latest {len(shown)}. For more, raise --limit.")


def run_runs_show(arguments: Namespace) -> None:
    run = Run(arguments.run)
    own = run.record
    if arguments.json:
        return _print_json(msgspec.to_builtins(own) | {"dir": str(run.dir), "config": run.config})
    facts: dict[str, Any] = {
        "run": f"{own.id} ({own.kind})",
        "name": own.name,
        "folder": _short(run.dir),
    }
    facts |= {"library": own.library, "env": own.env, **msgspec.structs.asdict(own.outcome)}
    facts |= {"versions": " ".join(own.versions), "notes": own.notes}
    for start in own.starts[-1:]:
        code = start.code
        facts["started"] = (
            own.created[:19] + " UTC" + f", {len(own.starts)} starts" * (len(own.starts) > 1)
        )
        facts["command"] = shlex.join(own.starts[0].command)
        changes = " with uncommitted changes" * code.dirty
        facts["code"] = (
            f"{code.repository} at {code.commit}{changes}" if code.commit else "no repository"
        )
        main = [
            f"{name} {start.packages[name]}" for name in _MAIN_PACKAGES if name in start.packages
        ]
        facts["packages"] = ", ".join([*main, f"and {len(start.packages) - len(main)} more"])
        facts["hardware"] = ", ".join(f"{key} {x}" for key, x in start.hardware.items())
    for name, value in facts.items():
        if value not in (None, ""):
            print(f"{name:12}{plain(value)}")
    if own.inputs:
        print("\nInputs:")
        _print_inputs(own, run.dir, 1, {own.id})
    if users := [x for x, _ in heads() if any(used.id == own.id for used in x.inputs)]:
        print("\nUsed by:", *(f"  {_line(head)}" for head in users), sep="\n")
    if own.artifacts:
        print()
        rows = ([path, x.size, x.sha256[:16]] for path, x in own.artifacts.items())
        print_table(["artifact", "bytes", "sha256"], rows)


def run_runs_compare(arguments: Namespace) -> None:
    groups = compare.rank(compare.gather(arguments.runs), arguments.metric, arguments.lowest)
    rows = [
        [place if x.values else None, x.label, *x.figures().values()]
        for place, x in enumerate(groups, 1)
    ]
    print(f"By {plain(arguments.metric)}, {'lowest' if arguments.lowest else 'highest'} first:")
    print_table(["rank", "settings", *groups[0].figures()], rows)
    _print_left_out(groups)
    if arguments.csv:
        compare.write_csv(groups, arguments.metric, absolute(arguments.csv))


def run_runs_plot(arguments: Namespace) -> None:
    if Path(arguments.out).suffix not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--out {arguments.out} must end in .png, .svg or .pdf.")
    runs, metric = compare.gather(arguments.runs), arguments.metric
    if metric not in (known := {key for run in runs for row in run.metrics for key in row}):
        raise ConfigError(f"No run has a curve of {metric}. {suggest(metric, known)}")
    groups = compare.group(runs)
    for group in groups:
        # A run that is live or was stopped has a curve, unless it cuts others short.
        if not group.finished:
            group.finished = [run for run, status in group.others.items() if status != "failed"]
            group.others = {run: x for run, x in group.others.items() if x == "failed"}
    found = {
        plain(x.label): [curves.points(run.metrics, arguments.x, metric) for run in x.finished]
        for x in groups
    }
    curves.draw(found, arguments.x, metric).savefig(absolute(arguments.out), dpi=120)
    _print_left_out(groups)
    print(f"Wrote {arguments.out}.")


def run_runs_mirror(arguments: Namespace) -> None:
    if arguments.wandb is not None:
        wandb.check_project(arguments.wandb, "--wandb")
        for run in compare.gather(arguments.runs):
            advice = wandb.send(run.dir, arguments.wandb)
            print(f"Mirrored {_short(run.dir)}. {advice}")
        return
    mlflow.check_url(arguments.to, "--to")
    runs, client = compare.gather(arguments.runs), mlflow.connect(arguments.to)
    from mlflow.exceptions import MlflowException

    for run in runs:
        try:
            mlflow.sync(client, run.dir)
        except MlflowException as error:
            raise ConnectionError(f"{arguments.to} did not take {run.dir}: {error}") from None
        print(f"Mirrored {_short(run.dir)}.")


def run_ui(arguments: Namespace) -> None:
    if arguments.folder:
        for head, folder in heads(_search(arguments.folder)):
            index.add(folder, head.id)
    elif Path("runs").is_dir():
        return run_ui(Namespace(folder="runs", port=arguments.port))
    mlflow_ui.show(arguments.port)


def _search(folder: str) -> list[Path]:
    if not absolute(folder).is_dir():
        raise ConfigError(f"There is no folder {folder}.")
    return jobs.search(absolute(folder), inputs=True)


def _print_inputs(head: Head, folder: Path, depth: int, seen: set[str]) -> None:
    for used in head.inputs:
        found = index.find(used.id, folder)
        earlier = found and Run(found).head
        line = _line(earlier) if earlier else f"{used.id}, which is not here"
        print("  " * depth + plain(f"{used.role}: {line}" + f", {used.file}" * bool(used.file)))
        if found and earlier and used.id not in seen:
            seen.add(used.id)
            _print_inputs(earlier, found, depth + 1, seen)


def _print_left_out(groups: list[compare.Group]) -> None:
    for run, status in (pair for group in groups for pair in group.others.items()):
        print(plain(f"Left out: {_short(run.dir)} ({status})."))


def _line(head: Head) -> str:
    return plain(f"{head.id} {head.kind} {head.name}, score {plain(head.outcome.return_mean)}")


def _short(folder: Path) -> str:
    for start, mark in ((Path.cwd(), ""), (Path.home(), "~/")):
        if folder.is_relative_to(start):
            return f"{mark}{folder.relative_to(start)}"
    return str(folder)


def _print_json(content: object) -> None:
    print(msgspec.json.encode(content).decode())

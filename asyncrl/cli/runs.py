"""The commands `asyncrl runs list`, `show`, `compare`, `plot` and `mirror`, and `asyncrl ui`."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import msgspec

from asyncrl.cli.tables import plain, print_table
from asyncrl.errors import ConfigError
from asyncrl.experiments import compare, mlflow_ui, report
from asyncrl.extras import check_installed
from asyncrl.registry.transfer import open_store
from asyncrl.runs import Run, figures, index, jobs, mlflow, wandb
from asyncrl.runs.files import absolute
from asyncrl.runs.record import Head
from asyncrl.runs.run import heads

_MAIN_PACKAGES = "python", "asyncrl", "torch", "gymnasium", "numpy"


def run_runs_list(arguments: Namespace) -> None:
    found: Sequence[tuple[Head, Path | None]]
    if arguments.source:
        found = [(head, None) for head in open_store(arguments.source).heads(arguments.limit + 1)]
    else:
        found = _find_and_index(arguments.folder) if arguments.folder else heads()
    shown = found[: arguments.limit]
    if arguments.json:
        _print_json(
            [msgspec.to_builtins(x) | {"dir": folder and str(folder)} for x, folder in shown]
        )
        return
    names = ["id", "kind", "name", "status", "steps", "score"]
    rows = []
    for x, folder in shown:
        status, last = (
            x.outcome.status + _cut_off(x),
            _short(folder) if folder else " ".join(x.versions),
        )
        rows.append(
            [x.id, x.kind, x.name, status, x.outcome.env_steps, x.outcome.return_mean, last]
        )
    print_table([*names, "versions" if arguments.source else "folder"], rows)
    if len(found) > len(shown):
        print(f"These are the latest {len(shown)}. For more, raise --limit.")


def run_runs_show(arguments: Namespace) -> None:
    run = Run(arguments.run)
    own = run.record
    if arguments.json:
        return _print_json(msgspec.to_builtins(own) | {"dir": str(run.dir), "config": run.config})
    facts: dict[str, object] = {"run": f"{own.id} ({own.kind})", "name": own.name}
    facts |= {"folder": _short(run.dir), "library": own.library, "env": own.env}
    facts |= msgspec.structs.asdict(own.outcome)
    facts |= {"versions": " ".join(own.versions), "notes": own.notes}
    for start in own.starts[-1:]:
        code = start.code
        again = f", {len(own.starts)} starts" if len(own.starts) > 1 else ""
        facts["started"] = f"{own.created[:19]} UTC{again}"
        facts["command"] = shlex.join(own.starts[0].command)
        commit = f"{code.commit} with uncommitted changes" if code.dirty else code.commit
        facts["code"] = f"{code.repository} at {commit}" if code.commit else "no repository"
        main = [f"{x} {start.packages[x]}" for x in _MAIN_PACKAGES if x in start.packages]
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
    comparison = _comparison(arguments, of_curves=False)
    tables = report.rank(comparison, arguments.lowest)
    order = "lowest" if arguments.lowest else "highest"
    print(f"By the interquartile mean (IQM) of {plain(arguments.metric)}, {order} first.")
    for task, rows in tables.items():
        basis = comparison.basis([x for row in rows for x in row.counted]) or "no scores"
        print(plain(f"\n{task}{', normalised' * (task == compare.ACROSS)} ({basis}):"))
        _print_rows(rows)
    print()
    if not report.has_intervals():
        comparison.notes.append("Intervals need scipy. Install it with: pip install scipy")
    _print_notes(comparison)
    if arguments.csv:
        report.write_scores(comparison, tables, absolute(arguments.csv))
    if arguments.out:
        shown = _chosen(report.panels(comparison, tables), arguments)
        figures.save(figures.of_scores(shown, arguments.width), absolute(arguments.out))
        print(f"Wrote {arguments.out}.")


def run_runs_plot(arguments: Namespace) -> None:
    comparison = _comparison(arguments, of_curves=True)
    _print_notes(comparison)
    shown = _chosen(comparison.panels, arguments)
    if arguments.csv:
        report.write_curves(comparison, shown, absolute(arguments.csv))
    figures.save(figures.of_curves(shown, arguments.width), absolute(arguments.out))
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
    if arguments.folder or Path("runs").is_dir():
        _find_and_index(arguments.folder or "runs")
    mlflow_ui.show(arguments.port)


def _find_and_index(folder: str) -> list[tuple[Head, Path]]:
    if not absolute(folder).is_dir():
        raise ConfigError(f"There is no folder {folder}.")
    found = heads(jobs.search(absolute(folder), inputs=True))
    for head, path in found:
        index.add(path, head.id)
    return found


def _print_inputs(head: Head, folder: Path, depth: int, seen: set[str]) -> None:
    for used in head.inputs:
        found = index.find(used.id, folder)
        earlier = found and Run(found).head
        line = _line(earlier) if earlier else f"{used.id}, which is not here"
        print("  " * depth + plain(f"{used.role}: {line}" + f", {used.file}" * bool(used.file)))
        if found and earlier and used.id not in seen:
            seen.add(used.id)
            _print_inputs(earlier, found, depth + 1, seen)


def _comparison(arguments: Namespace, of_curves: bool) -> compare.Comparison:
    if arguments.out is not None:
        if Path(arguments.out).suffix not in figures.FORMATS:
            raise ConfigError(f"--out {arguments.out} must end in .png, .svg or .pdf.")
        for module in ("matplotlib", "scipy"):
            check_installed(module, "A plot")
    if arguments.width is not None and not 2.5 <= arguments.width <= 20:
        raise ConfigError(f"--width {arguments.width:g} must be from 2.5 to 20 inches.")
    options = compare.Options(
        metric=arguments.metric,
        x=arguments.x if of_curves else "env_steps",
        by=arguments.by,
        tasks=arguments.tasks,
        reference=absolute(arguments.reference) if arguments.reference else None,
        rename=arguments.rename,
    )
    return compare.Comparison(compare.gather(arguments.runs), options, of_curves)


def _print_rows(rows: list[report.Row]) -> None:
    lines = []
    for place, row in enumerate(rows, 1):
        (iqm, low, high), own = row.series.estimate, row.statistics()
        interval = None if low is None else f"{plain(low)} to {plain(high)}"
        start = [place if row.counted else None, row.series.label, own.runs, iqm, interval]
        lines.append([*start, own.mean, own.std])
    print_table(["rank", "group", "runs", "IQM", "95% interval", "mean", "std"], lines)


def _print_notes(comparison: compare.Comparison) -> None:
    for entry, reason in (pair for group in comparison.groups for pair in group.left_out.items()):
        print(plain(f"Left out: {entry.place} ({reason})."))
    for note in comparison.notes:
        print(plain(note))


def _chosen(panels: list[figures.Panel], arguments: Namespace) -> list[figures.Panel]:
    wanted = {"all": (True, False), "across": (True,), "tasks": (False,)}[arguments.panels]
    chosen = [x for x in panels if (x.title == compare.ACROSS) in wanted]
    if not chosen:
        raise ConfigError("--panels across needs a group with scores on all of several tasks.")
    if not (chosen := [x for x in chosen if x.series]):
        raise ConfigError(f"There is no {arguments.metric} to draw, for the reasons above.")
    return chosen


def _line(head: Head) -> str:
    score = plain(head.outcome.return_mean)
    return plain(f"{head.id} {head.kind} {head.name}, score {score}{_cut_off(head)}")


def _cut_off(head: Head) -> str:
    return f", {head.outcome.cut_off:,} cut off" if head.outcome.cut_off else ""


def _short(folder: Path) -> str:
    for start, mark in ((Path.cwd(), ""), (Path.home(), "~/")):
        if folder.is_relative_to(start):
            return f"{mark}{folder.relative_to(start)}"
    return str(folder)


def _print_json(content: object) -> None:
    print(msgspec.json.encode(content).decode())

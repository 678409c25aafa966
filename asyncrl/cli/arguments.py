"""Declares every command of `asyncrl` and its arguments. It imports little, so `--help` is
quick."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

_OVERRIDES = "settings, as in env=cartpole algo.lr=1e-3 stop.steps=1e6"
_CHECKPOINT = "last (the default), best, a number of env steps, or a file"
_RUN = "the run's folder or id"
_REGISTRY = "FILE.yaml|URL"
_CFG = "job", "hydra", "all"
_JOBS = "trials that run at once; default: as many as fit"


AddCommand = Callable[..., argparse.ArgumentParser]


def make_parser() -> argparse.ArgumentParser:
    """main.py runs `asyncrl a b` as `run_a_b`, in the module that `_MODULES` has for `a`."""
    parser = argparse.ArgumentParser(prog="asyncrl", description="Train and evaluate agents.")
    add_command = _subcommands(parser)
    for module, declare in _MODULES.items():
        declare(add_command)
        for command in parser.get_default("choices").values():
            command.set_defaults(module=command.get_default("module") or module)
    return parser


def with_cfg_value(words: Sequence[str]) -> list[str]:
    """Spell out a plain `--cfg`, which would take the override after it for its value."""
    pairs = zip(words, [*words[1:], ""], strict=False)
    return ["--cfg=job" if x in ("--cfg", "-c") and after not in _CFG else x for x, after in pairs]


def _subcommands(parser: argparse.ArgumentParser) -> AddCommand:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parser.set_defaults(choices=commands.choices)
    return commands.add_parser


def _add_trust(command: argparse.ArgumentParser) -> None:
    command.add_argument("--trust", action="store_true", help="let other people's code run")


def _add_config_files(command: argparse.ArgumentParser) -> None:
    flags = "-cd", "--config-dir", "-cp", "--config-path"
    command.add_argument(*flags, metavar="DIR", help="a folder of your configs")
    command.add_argument("-cn", "--config-name", metavar="NAME", help="the file to start from")


def _add_keep_finished(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--keep-finished", action="store_true", help="count finished trials despite edited code"
    )


def _add_count(
    command: argparse.ArgumentParser, flag: str, default: int | None, help: str, least: int = 1
) -> None:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {least}")
        return int(text)

    help += f"; default: {default}" * (default is not None)
    command.add_argument(flag, type=count, default=default, metavar="N", help=help)


def _training(add_command: AddCommand) -> None:
    train = add_command("train", help="start a run")
    train.add_argument("-m", "--multirun", action="store_true", help="a run for each of key=a,b")
    _add_count(train, "--jobs", None, _JOBS)
    _add_keep_finished(train)
    train.add_argument("--metric", help="what a Hydra sweeper optimises; default: return_mean")
    train.add_argument(
        "-c", "--cfg", nargs="?", choices=_CFG, help="print every setting, and do not train"
    )
    train.add_argument("-p", "--package", metavar="KEY", help="print only that part of --cfg")
    train.add_argument("--resolve", action="store_true", help="as in Hydra; always on for job")
    check = add_command("check", help="test an env against the contract, and time it")
    for command in (train, check):
        _add_config_files(command)

    resume = add_command("resume", help="go on with a run, a sweep or a search")
    evaluate = add_command("eval", help="score a run's policy")
    export = add_command("export", help="save a run's policy as an ONNX or torch.export file")
    record = add_command("record", help="save a run's episodes as a Minari dataset")
    rerun = add_command("rerun", help="do a run again, and compare the two")
    for command in (resume, evaluate, export, record, rerun):
        command.add_argument("run", help=_RUN)
        _add_trust(command)
    for command in (resume, evaluate, export, record):
        command.add_argument("--checkpoint", default="last", help=_CHECKPOINT)
    record.add_argument("dataset", help="its Minari id, as in cartpole/expert-v0")
    for command in (evaluate, record):
        command.add_argument("--episodes", default="10", metavar="N", help="default: 10")
        command.add_argument("--stochastic", action="store_true", help="sample the actions")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--video", metavar="FILE", help="film the first episode: .mp4, .gif")
    export.add_argument(
        "file", nargs="?", help=".onnx or .pt2; default: policy.pt2, or NAME.pt2, in the run"
    )
    export.add_argument("--policy", metavar="NAME", help="which, if the run has several")

    for command in (train, check, resume, evaluate, record, rerun):
        command.add_argument("overrides", nargs="*", default=[], help=_OVERRIDES)

    join = add_command("join", help="add actors on this machine to a live run")
    join.add_argument("run", help="the run's folder")
    _add_count(join, "--processes", 1, "actor processes to add")
    join.add_argument("--interface", metavar="NAME", help="default: the run's network.interface")


def _searches(add_command: AddCommand) -> None:
    tune = add_command("tune", help="search for good settings, and write them to a file")
    _add_count(tune, "--trials", 30, "settings to try")
    _add_count(tune, "--top", 3, "how many of the best to run again")
    _add_count(tune, "--seeds", 3, "new seeds for each of those", least=0)
    tune.add_argument("--no-prune", action="store_true", help="let poor trials finish")
    pbt = add_command("pbt", help="train a population whose best replace its worst")
    _add_count(pbt, "--population", 8, "members", least=2)
    _add_count(pbt, "--generations", 10, "parts that stop.steps is divided into")
    for command in (tune, pbt):
        command.add_argument(
            "overrides", nargs="*", default=[], help="settings, and ranges: 'algo.lr=interval(0,1)'"
        )
        command.add_argument(
            "--hold", action="append", default=[], metavar="KEY", help="do not search this key"
        )
        command.add_argument("--metric", help="what to optimise; default: return_mean")
        command.add_argument("--lowest", action="store_true", help="lower is better")
        _add_count(command, "--jobs", None, _JOBS)
        _add_keep_finished(command)
        _add_config_files(command)


def _cluster(add_command: AddCommand) -> None:
    status = add_command("status", help="show how a run, or each trial of a sweep, stands")
    logs = add_command("logs", help="print what a run's SLURM jobs have printed")
    cancel = add_command("cancel", help="stop the SLURM jobs of a run or a sweep")
    for command in (status, logs, cancel):
        command.add_argument("run", help="the run's folder")
    for command in (status, logs):
        command.add_argument("-f", "--follow", action="store_true", help="go on until the jobs end")


def _watching(add_command: AddCommand) -> None:
    def seconds(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
        return float(text)

    top = add_command("top", help="show each part of a live run, and what limits the run")
    top.add_argument("--once", action="store_true", help="print one view, and exit")
    top.add_argument("--json", action="store_true", help="print one view as JSON, and exit")
    top.add_argument("--all", action="store_true", help="give each part a row, however many")
    trace = add_command("trace", help="record a live run's parts as a trace for Perfetto")
    trace.add_argument("--to", metavar="FILE", help="default: trace-DATE-TIME.json")
    for command, default, what in (top, 5, "take the rates over"), (trace, 3, "record"):
        command.add_argument("run", help=_RUN)
        help = f"how long to {what}; default: {default}"
        command.add_argument("--seconds", type=seconds, default=default, metavar="N", help=help)


def _add_grouping(command: argparse.ArgumentParser) -> None:
    keys: Any = {"type": lambda x: x.split(","), "action": "extend", "default": []}
    command.add_argument("--by", metavar="KEY,KEY", help="group by just these settings", **keys)
    command.add_argument("--tasks", metavar="KEY,KEY", help="settings that make a task", **keys)
    command.add_argument("--reference", metavar="FILE", help="a CSV of task,low,high to scale by")
    pair: Any = {"nargs": 2, "metavar": ("OLD", "NEW"), "action": "append", "default": []}
    command.add_argument("--rename", help="a group, a task or the metric", **pair)
    command.add_argument("--csv", metavar="FILE", help="also write the numbers there")
    command.add_argument("--panels", choices=["all", "tasks", "across"], default="all")
    command.add_argument("--width", type=float, metavar="INCHES", help="default: 3.25 or 6.75")


def _runs(add_command: AddCommand) -> None:
    add_subcommand = _subcommands(add_command("runs", help="list, show, compare and plot runs"))
    listing = add_subcommand("list", help="list your runs, newest first")
    listing.add_argument("folder", nargs="?", help="search this folder, and remember what is in it")
    listing.add_argument("--from", dest="source", metavar=_REGISTRY, help="list a registry's")
    _add_count(listing, "--limit", 30, "the most runs to list")
    show = add_subcommand("show", help="show a run's code, lineage and artifacts")
    show.add_argument("run", help=_RUN)
    for command in (listing, show):
        command.add_argument("--json", action="store_true", help="print JSON")
    compare = add_subcommand("compare", help="group runs by their settings, and rank them")
    plot = add_subcommand("plot", help="draw learning curves, with intervals over seeds")
    mirror = add_subcommand("mirror", help="send runs to MLflow or Weights & Biases")
    for command in (compare, plot, mirror):
        command.add_argument("runs", nargs="+", metavar="RUN", help="a folder, an id or a sweep")
    for command in (compare, plot):
        command.add_argument("--metric", default="return_mean", help="default: return_mean")
        _add_grouping(command)
    compare.add_argument("--lowest", action="store_true", help="rank the lowest first")
    compare.add_argument("--out", metavar="FILE", help="also draw the scores: .pdf, .svg, .png")
    plot.add_argument("--x", choices=["env_steps", "seconds"], default="env_steps")
    plot.add_argument("--out", default="curves.png", metavar="FILE", help="default: curves.png")
    tracker = mirror.add_mutually_exclusive_group(required=True)
    tracker.add_argument("--to", metavar="URL", help="an MLflow server")
    tracker.add_argument("--wandb", metavar="PROJECT", help="a W&B project, or ENTITY/PROJECT")

    ui = add_command("ui", help="show your runs in MLflow's UI")
    ui.add_argument("folder", nargs="?", help="also search this folder; default: runs")
    ui.add_argument("--port", type=int, default=5000, help="default: 5000; 0 takes a free one")


def _sharing(add_command: AddCommand) -> None:
    publish = add_command("publish", help="send a run and its inputs to a registry")
    publish.add_argument("run", help=_RUN)
    publish.add_argument("--to", required=True, metavar=_REGISTRY)
    publish.add_argument("--from", dest="source", metavar=_REGISTRY, help="take the run from there")
    publish.add_argument("--version", metavar="AGENT:VERSION", help="name it, for get_agent")
    publish.add_argument("--notes", default="", metavar="TEXT", help="shown on its page")
    publish.add_argument("--allow-missing", action="store_true", help="leave out lost inputs")
    pull = add_command("pull", help="fetch a run and its inputs, and run nothing")
    pull.add_argument("id", help="the run's id")
    pull.add_argument("--from", dest="source", required=True, metavar=_REGISTRY)
    pull.add_argument("--into", required=True, metavar="DIR", help="a new folder for the run")

    add_subcommand = _subcommands(add_command("registry", help="serve a web registry"))
    serve = add_subcommand("serve", help="serve a registry, with its leaderboards")
    serve.add_argument("folder", nargs="?", default="registry", help="default: registry")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")


def _repos(add_command: AddCommand) -> None:
    add_subcommand = _subcommands(add_command("repo", help="list or run a git repository's code"))
    listing = add_subcommand("list", help="list its components, and run nothing")
    run = add_subcommand("run", help="run a script, or build a class and call a method")
    for command in (listing, run):
        command.add_argument("source", help="a git URL, a folder, or GitHub's owner/name")
        command.add_argument("--ref", help="a branch, tag or commit; default: its HEAD")
        command.add_argument("--components", metavar="FILE", help="in place of its components.yaml")
    listing.add_argument("--save", metavar="FILE", help="write them as a components.yaml")
    listing.add_argument("--json", action="store_true", help="print JSON, with their arguments")
    run.add_argument("name", help="a component, a module.Class or a script.py")
    run.add_argument("arguments", nargs="*", default=[], help="values, and key=value")
    run.add_argument("--call", nargs="+", metavar="WORD", help="a method and its arguments")
    run.add_argument("--venv", action="store_true", help="use a virtual environment of its own")
    _add_trust(run)


_MODULES = {
    "commands": _training,
    "sweeps": _searches,
    "runs": _runs,
    "sharing": _sharing,
    "repos": _repos,
    "cluster": _cluster,
    "watching": _watching,
}

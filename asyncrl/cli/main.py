"""The `asyncrl` command: its arguments, and how it ends."""

import argparse
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from asyncrl.errors import ConfigError, PartFailed, suggest

_OVERRIDES = "settings, as in env=cartpole algo.lr=1e-3 stop.steps=1e6"
_CHECKPOINT = "last (the default), best, a number of env steps, or a file"


def main() -> NoReturn:
    sys.path.insert(0, str(Path.cwd()))
    try:
        _run(sys.argv[1:])
    except ConfigError as error:
        _exit(2, f"error: {error}")
    except PartFailed as error:
        _exit(1, str(error))
    except KeyboardInterrupt as interrupt:
        _exit(130, f"Interrupted. {interrupt}".strip())
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit(141, "")
    except OSError as error:
        _exit(1, f"error: {error}")
    _exit(0, "")


def _run(words: Sequence[str]) -> None:
    parser, commands = _parsers()
    if not words or words[0] not in commands:
        if words and not words[0].startswith("-"):
            raise ConfigError(f"Unknown command {words[0]}. {suggest(words[0], commands)}")
        parser.parse_args(words or ["--help"])
    arguments, unknown = commands[words[0]].parse_known_intermixed_args(words[1:])
    if unknown:
        flags = commands[words[0]]._option_string_actions
        raise ConfigError(
            f"Unknown option {unknown[0]}. {suggest(unknown[0], flags)} "
            "Settings have no dashes: key=value."
        )
    with contextlib.ExitStack() as stack:
        if words[0] in ("train", "resume", "join") and "launcher=inline" not in words:
            from asyncrl.launch.program import open_launcher

            # Its processes import torch while this one does, which saves seconds.
            launcher = open_launcher("local", ["asyncrl.training.wiring"])
            arguments.local = stack.enter_context(contextlib.closing(launcher))
        # Collections would scan torch's objects again and again, now and at exit.
        gc.disable()
        light = words[0] in ("status", "logs", "cancel")  # These need no torch.
        module = importlib.import_module(f"asyncrl.cli.{'cluster' if light else 'commands'}")
        gc.freeze()
        gc.enable()
        getattr(module, f"run_{words[0]}")(arguments)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="asyncrl", description="Train and evaluate agents.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="start a run")
    train.add_argument("-m", "--multirun", action="store_true", help="a run for each of key=a,b")
    train.add_argument("--cfg", action="store_true", help="print every setting, and do not train")
    check = commands.add_parser("check", help="test an env against the contract, and time it")
    for command in (train, check):
        command.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your configs")
        command.add_argument("-cn", "--config-name", metavar="NAME", help="the file to start from")

    resume = commands.add_parser("resume", help="go on with a run")
    evaluate = commands.add_parser("eval", help="score a run's policy")
    export = commands.add_parser("export", help="save a run's policy as a torch.export file")
    record = commands.add_parser("record", help="save a run's episodes as a Minari dataset")
    for command in (resume, evaluate, export, record):
        command.add_argument("run", help="the run's folder")
        command.add_argument("--checkpoint", default="last", help=_CHECKPOINT)
    record.add_argument("dataset", help="its Minari id, as in cartpole/expert-v0")
    for command in (evaluate, record):
        command.add_argument("--episodes", default="10", metavar="N", help="default: 10")
        command.add_argument("--stochastic", action="store_true", help="sample the actions")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--video", metavar="FILE", help="film the first episode: .mp4, .gif")
    export.add_argument(
        "file", nargs="?", help="default: policy.pt2, or NAME.pt2, in the run's folder"
    )
    export.add_argument("--policy", metavar="NAME", help="which, if the run has several")

    join = commands.add_parser("join", help="add actors on this machine to a live run")
    status = commands.add_parser("status", help="show how a run, or each trial of a sweep, stands")
    logs = commands.add_parser("logs", help="print what a run's SLURM jobs have printed")
    cancel = commands.add_parser("cancel", help="stop the SLURM jobs of a run or a sweep")
    for command in (join, status, logs, cancel):
        command.add_argument("run", help="the run's folder")
    join.add_argument("--processes", type=int, default=1, metavar="N", help="default: 1")
    join.add_argument("--interface", metavar="NAME", help="default: the run's network.interface")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the jobs end")

    for command in (train, check, resume, evaluate, record):
        command.add_argument("overrides", nargs="*", default=[], help=_OVERRIDES)
    return parser, dict(commands.choices)


def _exit(code: int, message: str) -> NoReturn:
    if message:
        print(message, file=sys.stderr)
    sys.exit(code)

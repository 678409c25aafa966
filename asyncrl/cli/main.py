"""The entry point of `asyncrl`. It parses the arguments, imports only the module of the chosen
command, runs the command, and turns an error into a message and an exit code."""

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from asyncrl.cli.arguments import make_parser, with_cfg_value
from asyncrl.errors import ConfigError, PartFailed, suggest
from asyncrl.internals import parser_options


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be beyond the locale.
    try:
        words = sys.argv[1:]
        if len(words) > 1 and words[0] == "resume" and Path(words[1], "sweep.json").is_file():
            from asyncrl.cli.again import command_of_sweep

            sys.argv[1:] = command_of_sweep(words[1], words[2:])
        sys.path.insert(0, str(Path.cwd()))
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
    parser, names, module = make_parser(), list[str](), None
    while choices := parser.get_default("choices"):
        if not words or words[0] not in choices:
            if words and not words[0].startswith("-"):
                raise ConfigError(f"Unknown command {words[0]}. {suggest(words[0], choices)}")
            parser.parse_args(words or ["--help"])
        parser, names, words = choices[words[0]], [*names, words[0]], words[1:]
        module = module or parser.get_default("module")
    arguments, unknown = parser.parse_known_intermixed_args(with_cfg_value(words))
    if unknown:
        raise ConfigError(
            f"Unknown option {unknown[0]}. {suggest(unknown[0], parser_options(parser))} "
            "Settings have no dashes: key=value."
        )
    with contextlib.ExitStack() as stack:
        elsewhere = "launcher=inline" in words or any(map(vars(arguments).get, ["multirun", "cfg"]))
        if names[0] in ("train", "resume", "rerun", "join") and not elsewhere:
            from asyncrl.launch.program import open_launcher

            # Its processes import torch while this one does, which saves seconds.
            launcher = open_launcher("local", ["asyncrl.training.wiring"])
            arguments.local = stack.enter_context(contextlib.closing(launcher))
        # Collections would scan torch's objects again and again, now and at exit.
        gc.disable()
        home = importlib.import_module(f"asyncrl.cli.{module}")
        gc.freeze()
        gc.enable()
        getattr(home, "_".join(["run", *names]))(arguments)


def _exit(code: int, message: str) -> NoReturn:
    if message:
        print(message, file=sys.stderr)
    sys.exit(code)

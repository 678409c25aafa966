"""What each command does with its arguments."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator

import yaml

from asyncrl.cli.display import LiveWatcher
from asyncrl.launch.launcher import Launcher
from asyncrl.launch.program import open_launcher
from asyncrl.runs import Run
from asyncrl.training import config, overrides
from asyncrl.training.api import evaluate_with
from asyncrl.training.compose import Composer
from asyncrl.training.overrides import Override
from asyncrl.training.session import Session
from asyncrl.training.sweep import run_sweep
from asyncrl.training.watcher import Watcher


def run_train(arguments: Namespace) -> None:
    trials = overrides.parse(arguments.overrides, arguments.multirun)
    composer = Composer(arguments.config_dir, arguments.config_name)
    if arguments.cfg:
        configs = [config.unparse(*config.parse(composer.compose(trial))) for trial in trials]
        print(yaml.safe_dump_all(configs, sort_keys=False), end="")
    elif arguments.multirun:
        run_sweep(composer, trials, lambda session: _launcher(arguments, session), _watcher)
    else:
        session = Session.new(composer.compose(trials[0]))
        session.run(_launcher(arguments, session), _watcher(session))


def run_resume(arguments: Namespace) -> None:
    (changes,) = overrides.parse(arguments.overrides)
    session = Session.resumed(Run(arguments.run), changes, arguments.checkpoint)
    session.run(_launcher(arguments, session), _watcher(session))


def run_eval(arguments: Namespace) -> None:
    changes = [
        Override("eval.episodes", arguments.episodes),
        Override("eval.deterministic", not arguments.stochastic),
        *overrides.parse(arguments.overrides)[0],
    ]
    with _printing_to_stderr():
        result = evaluate_with(Run(arguments.run), arguments.checkpoint, changes)
    if arguments.json:
        print(json.dumps(result))
    else:
        print(
            f"Mean return {result['return_mean']:,.5g} (deviation {result['return_std']:,.3g}) "
            f"over {result['episodes']} episodes, from the checkpoint at step "
            f"{result['env_steps']:,}."
        )


def _launcher(arguments: Namespace, session: Session) -> Launcher:
    name = session.plan.config.launcher
    return arguments.local if name == "local" else open_launcher(name)


def _watcher(session: Session) -> Watcher:
    # A live display would draw over a debugger's prompt.
    live = sys.stdout.isatty() and session.plan.config.launcher != "inline"
    return LiveWatcher() if live else Watcher()


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what the user's env prints, even from C, out of the result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)

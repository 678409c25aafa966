"""The commands that need torch: `train`, `resume`, `rerun`, `join`, `eval`, `record`, `check` and
`export`. main.py calls `run_NAME` with the parsed arguments of the command NAME."""

import contextlib
import functools
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from asyncrl.cli.display import LiveDisplay
from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.cluster.join import join
from asyncrl.cluster.start import start
from asyncrl.config import overrides, schema
from asyncrl.config.compose import Composer
from asyncrl.config.hydra_block import HydraBlock
from asyncrl.config.overrides import Override
from asyncrl.config.trust import using
from asyncrl.errors import ConfigError, PartFailed, suggest
from asyncrl.experiments import hydra_runner
from asyncrl.experiments.sweep import run_sweep
from asyncrl.launch.launcher import Interrupt
from asyncrl.launch.output import printable
from asyncrl.planning.check import check
from asyncrl.planning.openspiel import can_train
from asyncrl.policy.evaluation import Evaluation
from asyncrl.policy.export import USAGE, check_target, export_policy
from asyncrl.policy.language import LanguagePolicy
from asyncrl.policy.policy import load
from asyncrl.policy.recording import RAW, record_with
from asyncrl.registry.rerun import Rerun, score
from asyncrl.runs import Run
from asyncrl.runs.files import absolute
from asyncrl.training.display import Display
from asyncrl.training.report import by_policy, from_failures, from_info
from asyncrl.training.session import Session


def run_train(arguments: Namespace) -> None:
    words, hydra_words = overrides.split_hydra(arguments.overrides)
    hydra_runner.set_plugin_defaults()
    composer = Composer(arguments.config_dir, arguments.config_name, hydra_words)
    block = composer.block(overrides.first_values(words))
    multirun = arguments.multirun or block.is_multirun
    by_hydra = block.job_keys + block.plugins * multirun
    start_here = functools.partial(_start, arguments)
    if arguments.cfg:
        return _print_settings(arguments, composer, words, multirun)
    _check_flags(arguments, block, multirun)
    if multirun and by_hydra:
        hydra_runner.run_multirun(
            composer, words, SweepDisplay(), arguments.metric, arguments.keep_finished
        )
    elif multirun:
        grid = overrides.parse(block.with_params(words), multirun)
        run_sweep(
            composer, grid, SweepDisplay(), arguments.jobs, start_here, arguments.keep_finished
        )
    elif by_hydra:
        hydra_runner.run_single(composer, words, start_here)
    else:
        job = composer.compose_job(overrides.parse(words)[0])
        os.environ.update(job.environment)
        start_here(Session.new(job.values))


def _check_flags(arguments: Namespace, block: HydraBlock, multirun: bool) -> None:
    """Refuse what would have no effect."""
    typed = [x for x in arguments.overrides if re.match(r"\+*hydra[./](launcher|sweep)", x)]
    flags = {"--jobs": arguments.jobs, "--keep-finished": arguments.keep_finished}
    for word in [] if multirun else typed + [flag for flag, given in flags.items() if given]:
        raise ConfigError(f"{word} is for a sweep. Add --multirun.")
    for cause in block.plugins + block.job_keys if arguments.jobs else ():
        raise ConfigError(
            f"With {cause}, Hydra launches the trials, so --jobs cannot apply. Use "
            "hydra/launcher=joblib hydra.launcher.n_jobs=N."
        )
    if arguments.metric and not (multirun and block.has_sweeper):
        raise ConfigError("--metric is for a sweeper. Add --multirun hydra/sweeper=optuna.")
    if arguments.package or arguments.resolve:
        raise ConfigError("--package and --resolve change what --cfg prints. Add --cfg.")


def _print_settings(
    arguments: Namespace, composer: Composer, words: list[str], multirun: bool
) -> None:
    block = composer.block(first := overrides.first_values(words))
    grid = [first]
    if not (multirun and block.has_sweeper):
        grid = overrides.parse(block.with_params(words) if multirun else words, multirun)
    shown: list[Any] = [{}]
    if arguments.cfg != "hydra":
        jobs = (composer.compose_job(x, i if multirun else None) for i, x in enumerate(grid))
        shown = [schema.unparse(*schema.parse(job.values)) for job in jobs]
    if arguments.cfg != "job":
        own = hydra_runner.hydra_settings(composer, words, arguments.resolve)
        shown = [own | each for each in shown]
    for name in arguments.package.split(".") if arguments.package else ():
        if name not in (known := shown[0] if isinstance(shown[0], dict) else {}):
            raise ConfigError(
                f"--package {arguments.package} is no setting. {suggest(name, known)}"
            )
        shown = [each.get(name) for each in shown]
    text = yaml.safe_dump_all(shown, sort_keys=False, allow_unicode=True)
    if printable(text) != text:  # With YAML's own escapes, so that it can be read back.
        text = yaml.safe_dump_all(shown, sort_keys=False)
    print(text.removesuffix("...\n"), end="")


def run_resume(arguments: Namespace) -> None:
    (changes,) = overrides.parse(arguments.overrides)
    with using(run := Run(arguments.run), arguments.trust):
        _start(arguments, Session.resumed(run, changes, arguments.checkpoint))


def run_rerun(arguments: Namespace) -> None:
    (changes,) = overrides.parse(arguments.overrides)
    again = Rerun(Run(arguments.run), changes, arguments.trust, quiet=False)
    again.do(lambda session: _start(arguments, session))
    if again.mismatch:
        raise PartFailed(again.mismatch)


def _start(arguments: Namespace, session: Session) -> Run | None:
    # A live display would draw over a debugger's prompt.
    live = sys.stdout.isatty() and session.plan.config.launcher == "local"
    return start(session, LiveDisplay() if live else Display(), vars(arguments).get("local"))


def run_join(arguments: Namespace) -> None:
    with Interrupt():
        join(Run(arguments.run), arguments.local, arguments.processes, arguments.interface)


def run_eval(arguments: Namespace) -> None:
    run, changes = Run(arguments.run), _eval_overrides(arguments)
    with _printing_to_stderr():
        result, folder = score(run, arguments.checkpoint, changes, arguments.video, arguments.trust)
    print(json.dumps(result) if arguments.json else _scores(result, folder))


def run_record(arguments: Namespace) -> None:
    run, name = Run(arguments.run), arguments.dataset
    with using(run, arguments.trust):
        evaluation = Evaluation(run, arguments.checkpoint, _eval_overrides(arguments) + RAW)
        result = record_with(evaluation, name)
    print(_scores(result, evaluation.folder))
    print(f"Wrote {sum(result['lengths']):,} steps to {result['folder']}.")
    print(f"To clone them: asyncrl train algo=bc algo.dataset={name} env=...")


def _eval_overrides(arguments: Namespace) -> list[Override]:
    return [
        Override("eval.episodes", arguments.episodes),
        Override("eval.deterministic", not arguments.stochastic),
        *overrides.parse(arguments.overrides)[0],
    ]


def _scores(result: dict[str, Any], folder: Path) -> str:
    step = ""
    if "checkpoint" in result:
        step = f", from the checkpoint at step {result['env_steps']:,}"
    return (
        f"Mean return {result['return_mean']:,.5g} (deviation {result['return_std']:,.3g}) "
        f"over {result['episodes']} episodes{step}.{by_policy(result)}"
        + from_info(result.get("metrics", {}))
        + from_failures(result.get("metrics", {}))
        + (f" Tracked as run {Run(folder).id}." if folder.exists() else "")
    )


def run_check(arguments: Namespace) -> None:
    words, hydra_words = overrides.split_hydra(arguments.overrides)
    composer = Composer(arguments.config_dir, arguments.config_name, hydra_words)
    job = composer.compose_job(overrides.parse(words)[0])
    os.environ.update(job.environment)
    verdict = check(job.values)
    spec = verdict.plan.spec
    print(spec.source.name)
    for policy, model_spec in spec.models.items():
        if agents := spec.players[policy]:
            print(f"  policy {policy}: {', '.join(map(str, agents))}")
        for name, space in model_spec.spaces._asdict().items():
            print(f"  {name} space: {' '.join(str(space).split())}")
    for fact in verdict.facts:
        print(f"  {fact}")
    for warning in verdict.warnings:
        print(f"warning: {warning}")
    if verdict.breaches:
        raise PartFailed("\n".join(f"breach: {breach}" for breach in verdict.breaches))
    actions = [model_spec.spaces.action for model_spec in spec.models.values()]
    fitting = composer.algorithms(actions, lambda algorithm: can_train(algorithm, spec.source))
    print(f"It keeps the contract. Algorithms that fit: {', '.join(fitting) or 'none'}.")


def run_export(arguments: Namespace) -> None:
    run, name = Run(arguments.run), arguments.policy
    policy = load(run.dir, arguments.checkpoint, policy=name, trust=arguments.trust)
    if isinstance(policy, LanguagePolicy):
        policy.export(path := absolute(arguments.file or run.dir / "model"))
        return print(f"Wrote {path}. Load it with AutoModelForCausalLM.from_pretrained(FOLDER).")
    check_target(path := absolute(arguments.file or run.dir / f"{name or 'policy'}.pt2"))
    description = export_policy(policy, path)
    print(f"Wrote {path}. {USAGE[path.suffix]}")
    print(json.dumps(description, indent=2))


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

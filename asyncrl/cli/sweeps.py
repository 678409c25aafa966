"""`asyncrl tune` and `asyncrl pbt`."""

from argparse import Namespace

from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.experiments.journal import Kind
from asyncrl.experiments.population import PopulationOptions, train_population
from asyncrl.experiments.search import Search
from asyncrl.experiments.tuning import TuneOptions, tune


def run_tune(arguments: Namespace) -> None:
    options = TuneOptions(
        arguments.trials, arguments.seeds, arguments.top, not arguments.no_prune, arguments.jobs
    )
    tune(_search("tune", arguments), options, SweepDisplay())


def run_pbt(arguments: Namespace) -> None:
    options = PopulationOptions(arguments.population, arguments.generations, arguments.jobs)
    train_population(_search("pbt", arguments), options, SweepDisplay())


def _search(kind: Kind, arguments: Namespace) -> Search:
    words, hydra_words = overrides.split_hydra(arguments.overrides)
    composer = Composer(arguments.config_dir, arguments.config_name, hydra_words)
    return Search(
        kind,
        composer,
        words,
        held=arguments.hold,
        metric=arguments.metric,
        lowest=arguments.lowest,
        keep_finished=arguments.keep_finished,
    )

"""Population-based training (Jaderberg et al., 2017), as a schedule of ordinary runs.

After each generation the worst members stop. A copy of one of the best takes the place of each,
with perturbed settings. So a run has one set of settings, and names the run that it is a copy of.
"""

import os
import random
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from asyncrl import seeds
from asyncrl.config.overrides import Override, apply, as_typed, from_values
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.executor import Executor
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.search import Search
from asyncrl.experiments.sweep_folder import Watcher
from asyncrl.experiments.trial import Trial, last_score
from asyncrl.runs import Run, digests, index, modules, provenance, record, replay_file, tracking
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.files import flatten
from asyncrl.runs.folder import write_config, write_summary

_SHARE = 0.25
"""The fraction of the members that are replaced, and the fraction that may be copied."""
_RESAMPLE = 0.25
"""The chance that a copy's setting is drawn afresh, and not moved from its parent's."""
_IN_THE_WEIGHTS = "model", "policies", "init_from", "env.id", "env.factory", "algo._target_"
_COPIED = "metrics.jsonl", digests.NAME, "checkpoints/best.pt", replay_file.NAME
_COPIED_FOLDERS = replay_file.FOLDER, modules.FOLDER, "code", "used"


@dataclass
class PopulationOptions:
    size: int
    generations: int
    jobs: int | None


def train_population(search: Search, options: PopulationOptions, watcher: Watcher) -> None:
    stop = search.plan.config.stop
    if not stop.steps or stop.seconds or stop.steps < options.generations:
        raise ConfigError(
            "A population divides stop.steps into generations. Set it to at least --generations, "
            "and set stop.seconds=null."
        )
    for key in search.space:
        if key in ("algo", "env") or key.startswith(_IN_THE_WEIGHTS):
            raise ConfigError(f"A copy keeps its parent's {key}. Search that with asyncrl tune.")
    if search.is_dry_run():
        return
    fixed = {"--population": options.size, "--generations": options.generations}
    with search.open(watcher, jobs=options.jobs, most=options.size, fixed=fixed) as executor:
        line = _Population(search, options, executor).evolve()
    best = line[-1]
    watcher.say(f"Member {best.dir} is the best, with a {search.metric} of {best.score:,.5g}:")
    for entry in line:
        words = " ".join(as_typed(Override(*pair)) for pair in entry.settings.items())
        watcher.say(f"  from step {entry.born:,} as member {entry.dir}: {words}")
    folder = os.path.relpath(executor.sweep.folder(best))
    watcher.say(f"To see its lineage: asyncrl runs show {folder}")


class _Population:
    def __init__(self, search: Search, options: PopulationOptions, executor: Executor) -> None:
        self._search, self._options, self._executor = search, options, executor
        self._sweep, self._journal = executor.sweep, executor.sweep.journal
        self._total = search.start["stop"]["steps"]

    def evolve(self) -> list[Entry]:
        """Train every generation. Return the best member's ancestors, oldest first, and itself."""
        journal = self._journal
        if not journal.trials:
            space, rng = self._search.space, self._rng()
            start = flatten(self._search.start)
            self._add({key: start[key] for key in space if key in start})
            while len(journal.trials) < self._options.size:
                self._add({key: values.sample(rng) for key, values in space.items()})
        while True:
            ranked = self._train_generation()
            solved = any(self._sweep.summary(x).stopped_by != "stop.steps" for x in ranked)
            if solved or journal.generation + 1 == self._options.generations:
                break
            self._replace_worst(ranked)
            journal.generation += 1
            self._sweep.save()
        line = [ranked[0]]
        while parent := line[0].parent:
            line.insert(0, journal.trials[int(parent)])
        return line

    def _train_generation(self) -> list[Entry]:
        """Return the members that have a score, best first."""
        search = self._search
        until = self._total * (self._journal.generation + 1) // self._options.generations
        members = [entry for entry in self._journal.trials if not entry.verdict]
        # New members go first, because each must be copied before its parent trains on.
        ordered = sorted(members, key=lambda x: self._sweep.folder(x).exists())
        self._executor.run(ordered, lambda entry: self._trial(entry, until), self._score)
        if not (scored := [x for x in members if not x.error and x.score is not None]):
            raise PartFailed(
                f"No member has a {search.metric} at step {until:,}. If none failed, no episode "
                "has ended yet: use fewer --generations, in another run.dir."
            )
        return sorted(scored, key=lambda entry: -search.sign * (entry.score or 0))

    def _score(self, entry: Entry) -> None:
        if not entry.error:
            entry.score = last_score(self._sweep.folder(entry), self._search.metric)

    def _replace_worst(self, ranked: list[Entry]) -> None:
        """Every member that has no score is replaced, however many there are."""
        count, rng = max(round(self._options.size * _SHARE), 1), self._rng()
        kept = ranked[: self._options.size - count]
        for entry in [x for x in self._journal.trials if not x.verdict and x not in kept]:
            entry.verdict, parent, settings = "replaced", rng.choice(kept[:count]), {}
            for key, values in self._search.space.items():
                fresh = rng.random() < _RESAMPLE
                old = parent.settings.get(key)
                settings[key] = values.sample(rng) if fresh else values.perturb(old, rng)
            child = self._add(settings)
            child.parent, child.born = parent.dir, self._sweep.summary(parent).env_steps

    def _add(self, settings: dict[str, object]) -> Entry:
        self._journal.trials.append(Entry(str(len(self._journal.trials)), settings, self._total))
        return self._journal.trials[-1]

    def _trial(self, entry: Entry, until: int) -> Trial:
        """The member's trial for this generation. A new member gets a copy of its parent's run."""
        values = self._search.values(entry.settings)
        changes = {
            "stop.steps": until,
            "stop.schedule_steps": values["stop"]["schedule_steps"] or self._total,
            "seed": values["seed"] + int(entry.dir),
            "run.name": f"{self._search.plan.name}-member-{entry.dir}",
        }
        trial = Trial(self._sweep.folder(entry), apply(values, from_values(changes)))
        if entry.parent and not trial.has_begun:
            _copy_run(self._sweep.root / entry.parent, trial)
        return trial

    def _rng(self) -> random.Random:
        seed = self._search.plan.config.seed
        return random.Random(seeds.derive(seed, "population", len(self._journal.trials)))


def _link(source: str, target: str) -> None:
    """Link a file of replay if possible. Those files are large, and never change once written."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy_run(parent: Path, child: Trial) -> None:
    """Copy a run with its optimiser, replay and metrics, so that the copy can be resumed."""
    partial = child.folder.with_name(f".{child.folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    (partial / "checkpoints").mkdir(parents=True)
    checkpoint, run = Checkpoints(parent).find(), Run(parent)
    for name in (*_COPIED, checkpoint.relative_to(parent)):
        if (parent / name).exists():
            shutil.copyfile(parent / name, partial / name)
    for name in (name for name in _COPIED_FOLDERS if (parent / name).exists()):
        copy = _link if name == replay_file.FOLDER else shutil.copy2
        shutil.copytree(parent / name, partial / name, symlinks=True, copy_function=copy)
    name, config = child.values["run"]["name"], run.config
    same = {"actors.groups": config["actors"]["groups"], "run.dir": str(child.folder)}
    write_config(partial, apply(child.values, from_values(same)))
    write_summary(partial, run.summary | {"name": name, "restarts": 0})
    own = run.record
    own.id, own.name, own.created = secrets.token_hex(8), name, provenance.now()
    own.inputs = [tracking.as_input(parent, "parent", checkpoint)]
    own.starts, own.artifacts = [], {}
    record.write(partial, own)
    partial.rename(child.folder)
    index.add(child.folder, own.id)

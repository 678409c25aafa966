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
from typing import Any

import msgspec

from asyncrl import seeds
from asyncrl.config.overrides import Override, apply, as_typed
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.board import Watcher
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.scheduler import Scheduler, scheduling
from asyncrl.experiments.search import Search
from asyncrl.experiments.trial import Trial
from asyncrl.runs import Run, digests, index, modules, provenance, record, replay_file, tracking
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.folder import write_config, write_summary

_SHARE = 0.25
"""Of the members, the worst that are replaced and the best that are copied."""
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
    fixed: dict[str, Any] = {"--population": options.size, "--generations": options.generations}
    with (
        search.opening(watcher, **fixed) as board,
        scheduling(board, [search.plan], watcher, options.jobs, options.size) as scheduler,
    ):
        line = _Population(search, options, scheduler).evolve()
    best = line[-1]
    watcher.say(f"Member {best.dir} is the best, with a {search.metric} of {best.score:,.5g}:")
    for entry in line:
        words = " ".join(as_typed(Override(*pair)) for pair in entry.settings.items())
        watcher.say(f"  from step {entry.born:,} as member {entry.dir}: {words}")
    watcher.say(f"To see its lineage: asyncrl runs show {os.path.relpath(board.folder(best))}")


class _Population:
    def __init__(self, search: Search, options: PopulationOptions, scheduler: Scheduler) -> None:
        self._search, self._options, self._scheduler = search, options, scheduler
        self._board, self._journal = scheduler.board, scheduler.board.journal
        self._total = search.start["stop"]["steps"]

    def evolve(self) -> list[Entry]:
        """The best member, after its ancestors."""
        journal = self._journal
        if not journal.trials:
            space, rng = self._search.space, self._rng()
            self._add(self._search.first_settings())
            while len(journal.trials) < self._options.size:
                self._add({key: values.sample(rng) for key, values in space.items()})
        while True:
            ranked = self._train_generation()
            solved = any(self._board.summary(x)["stopped_by"] != "stop.steps" for x in ranked)
            if solved or journal.generation + 1 == self._options.generations:
                break
            self._replace_worst(ranked)
            journal.generation += 1
            self._scheduler.save()
        line = [ranked[0]]
        while parent := line[0].parent:
            line.insert(0, journal.trials[int(parent)])
        return line

    def _train_generation(self) -> list[Entry]:
        """Gives the members that have a score, best first."""
        board, search = self._board, self._search
        until = self._total * (self._journal.generation + 1) // self._options.generations
        members = [entry for entry in self._journal.trials if not entry.verdict]
        due = []
        for entry in members:
            entry.error = None  # Only a generation that was cut short has left one.
            try:
                trial = self._trial(entry, until)
            except ConfigError as error:
                entry.error = str(error)
                continue
            if entry.parent and not trial.has_begun:  # Before any parent goes on.
                _copy_run(board.root / entry.parent, trial)
            if not _has_reached(board.summary(entry), until):
                due.append((entry, trial))
        self._scheduler.run(iter(due), self._score)
        for entry in members:
            self._score(entry)
        self._scheduler.save()
        if not (scored := [x for x in members if not x.error and x.score is not None]):
            raise PartFailed(
                f"No member has a {search.metric} at step {until:,}. If none failed, no episode "
                "has ended yet: use fewer --generations, in another run.dir."
            )
        return sorted(scored, key=lambda entry: -search.sign * (entry.score or 0))

    def _score(self, entry: Entry) -> None:
        if not entry.error:
            self._search.check_metric(self._board.folder(entry))
            entry.score = self._search.score(self._board.folder(entry))

    def _replace_worst(self, ranked: list[Entry]) -> None:
        """Those with no score go first, however many they are."""
        count, rng = max(round(self._options.size * _SHARE), 1), self._rng()
        kept = ranked[: self._options.size - count]
        for entry in [x for x in self._journal.trials if not x.verdict and x not in kept]:
            entry.verdict, parent, settings = "replaced", rng.choice(kept[:count]), {}
            for key, values in self._search.space.items():
                fresh = rng.random() < _RESAMPLE
                old = parent.settings.get(key)
                settings[key] = values.sample(rng) if fresh else values.perturb(old, rng)
            child = self._add(settings)
            child.parent, child.born = parent.dir, self._board.summary(parent)["env_steps"]

    def _add(self, settings: dict[str, Any]) -> Entry:
        self._journal.trials.append(Entry(str(len(self._journal.trials)), settings, self._total))
        return self._journal.trials[-1]

    def _trial(self, entry: Entry, until: int) -> Trial:
        folder, values = self._search.trial(self._board, entry)
        changes = {
            "stop.steps": until,
            "stop.schedule_steps": values["stop"]["schedule_steps"] or self._total,
            "seed": values["seed"] + int(entry.dir),
            "run.name": f"{self._search.plan.name}-member-{entry.dir}",
        }
        return Trial(folder, apply(values, [Override(*pair) for pair in changes.items()]))

    def _rng(self) -> random.Random:
        seed = self._search.plan.config.seed
        return random.Random(seeds.derive(seed, "population", len(self._journal.trials)))


def _has_reached(summary: dict[str, Any], steps: int) -> bool:
    finished = summary.get("status") == "finished"
    return finished and (summary["env_steps"] >= steps or summary["stopped_by"] != "stop.steps")


def _link(source: str, target: str) -> None:
    """Replay's files are large, and are never changed once written."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy_run(parent: Path, child: Trial) -> None:
    """With its optimiser, replay and curve, so that the copy goes on as a resumed run does."""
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
    write_config(partial, apply(child.values, [Override(*pair) for pair in same.items()]))
    write_summary(partial, run.summary | {"name": name, "restarts": 0})
    own: dict[str, Any] = {"id": secrets.token_hex(8), "name": name, "created": provenance.now()}
    own |= {"inputs": [tracking.as_input(parent, "parent", checkpoint)], "starts": []}
    record.write(partial, msgspec.structs.replace(run.record, artifacts={}, **own))
    partial.rename(child.folder)
    index.add(child.folder, own["id"])

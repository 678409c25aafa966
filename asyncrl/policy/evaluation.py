"""Evaluates a checkpoint in this process, and makes the evaluator and the services of a run."""

import contextlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asyncrl import seeds
from asyncrl.actors.evaluator import Evaluator, Subject
from asyncrl.actors.publication import Outlet, Publication
from asyncrl.actors.runner import SavedStates
from asyncrl.actors.video import check_can_write
from asyncrl.config.compose import replace_env
from asyncrl.config.layout import EVALUATOR, LEARNER, service_name
from asyncrl.config.overrides import Override, apply
from asyncrl.config.plan import Plan
from asyncrl.config.trust import check_trained, config_of
from asyncrl.construction import construct
from asyncrl.errors import ConfigError
from asyncrl.families import family_of
from asyncrl.launch.part import Part
from asyncrl.launch.program import Program
from asyncrl.models.shared_weights import write_weights
from asyncrl.planning.eval_env import overlay
from asyncrl.planning.planner import make_plan
from asyncrl.policy import lineage
from asyncrl.policy.weights import check_fits, find_origins, swapped_policies, weights_of
from asyncrl.rpc import Handle, Remote, alarms
from asyncrl.rpc.services import Services
from asyncrl.runs import Run, checkpoints, modules, tracking
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.faults import Faults
from asyncrl.runs.files import PathLike, absolute
from asyncrl.runs.record import Kind
from asyncrl.settings import Target

EVALUATION = "evaluation"


class Evaluation:
    """Making one checks everything. `run` plays the episodes, as the tracked run in `folder`."""

    folder: Path

    def __init__(
        self,
        run: Run,
        choice: str | int,
        changes: Sequence[Override],
        video: PathLike | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        """`config` stands in for the run's own."""
        check_trained(run)
        if fixed := {"algo", "init_from"} & {change.key for change in changes}:
            raise ConfigError(
                f"An evaluation cannot change {min(fixed)}: it scores this run's own policy. "
                "To choose its weights, use --checkpoint."
            )
        if video is None and any(x.key == "eval.video" and x.value for x in changes):
            raise ConfigError("eval.video films periodic evaluations. Here, use --video FILE.")
        self._video = None if video is None else str(absolute(video))
        if video is not None:
            check_can_write(absolute(video))
        self._path = checkpoints.Checkpoints(run.dir).find(choice)
        self._saved = checkpoints.read(self._path)
        changes = [*replace_env(list(changes)), Override("launcher", "inline")]
        changes.append(Override("eval.video", video is not None))
        values = _for_evaluation(config or config_of(run), changes)
        self.plan = make_plan(values, for_training=False)
        check_fits(self.plan, self._saved, self._path)
        origins = find_origins(self.plan, swapped_policies(run.config, values))
        for name, origin in origins.items():
            weights_of(self._saved)[name] = weights_of(checkpoints.read(origin.path))[origin.policy]
        own = tracking.checkpoint_input(self._path, "evaluated")
        self.inputs = own or [tracking.as_input(run.dir, "evaluated", self._path)]
        self.inputs += lineage.weights_inputs(self.plan, origins)
        for name, path in modules.find(self.plan.values).items():
            kept = run.dir / modules.FOLDER / name
            if kept.is_file() and kept.read_bytes() != path.read_bytes():
                print(
                    f"warning: this uses {name}, which has changed since {kept}.", file=sys.stderr
                )
        self._data = modules.data_files(self.plan.config.run.include, run.dir)
        self._used = [self._path, *(origin.path for origin in origins.values())]

    def run(self) -> dict[str, Any]:
        with self.tracked("evaluation") as result:
            return result

    @contextlib.contextmanager
    def tracked(self, kind: Kind) -> Iterator[dict[str, Any]]:
        """Gives the result while its run is still open, for more files to be added."""
        plan, progress = self.plan, self._saved["progress"]
        label = lineage.label_of(plan, kind, self.inputs, self._data)
        with tracking.side_run(label, plan.values) as (self.folder, summary):
            modules.save(modules.find(plan.values) | self._data, self.folder)
            tracking.keep_used(self.folder, self._used)
            result = self._play() | {"env_steps": progress["env_steps"]}
            summary |= result | {"seconds": progress["seconds"]}
            if self._video:
                shutil.copyfile(self._video, self.folder / f"video{Path(self._video).suffix}")
            yield result | {"checkpoint": str(self._path)}

    def _play(self) -> dict[str, Any]:
        program, evaluate = Program(), Handle(EVALUATOR, Evaluator).evaluate
        program.add(evaluator_part(self.plan, None))
        program.spawn(EVALUATION, evaluate, subject_of(self._saved), self._video)
        with seeds.keeping_globals():
            seeds.seed_globals(seeds.derive(self.plan.config.seed, EVALUATION))
            return program.run("inline")[EVALUATION][0]


def _for_evaluation(config: dict[str, Any], changes: Sequence[Override]) -> dict[str, Any]:
    """The settings with `eval.env` as their `env`. Changes to `env` win over `eval.env`."""
    of_env = [x for x in changes if x.key.partition(".")[0] == "env"]
    values = apply(config, [x for x in changes if x.key.partition(".")[0] != "env"])
    if isinstance(own := values["eval"].get("env"), dict):
        values |= {"env": overlay(values["env"], own), "eval": values["eval"] | {"env": None}}
    return apply(values, of_env) | {"callbacks": None}


def service_part(plan: Plan, key: str, saved: Checkpoint) -> Part:
    arguments = plan.config.services[key], plan.spec.services
    state, timeout = saved.get("services", {}).get(key), plan.spec.timeout
    return Part(service_name(key), _build, arguments, {}, True, state, timeout)


def _build(target: Target, services: dict[str, Handle]) -> Remote:
    """A service has the others' handles by the time that its constructor runs, as a Loop does."""
    alarms.watch()
    return construct(target.cls, {"services": Services(services)}, **target.kwargs)


def subject_of(saved: Checkpoint) -> Subject:
    """What an evaluator needs of a checkpoint. Keep it until the evaluator has answered."""
    files = {name: write_weights(weights) for name, weights in weights_of(saved).items()}
    return Subject(
        Publication(0, 0, files, saved.get("opponents", {}), []),
        SavedStates(saved.get("loops", {}), saved.get("wrappers", {})),
        {service_name(key): state for key, state in saved["services"].items()},
    )


def evaluator_part(plan: Plan, faults: Faults | None) -> Part:
    family, config, spec = family_of(plan.algorithm), plan.config, plan.eval_spec
    cls, device, threads = family.evaluator(plan)
    services = [service_part(plan, key, {}) for key in config.services]
    arguments = spec, family.runner(spec.source), config.eval, plan.env_count, config.seed
    others = services, faults, Handle(LEARNER, Outlet), device, threads
    return Part(EVALUATOR, cls, (*arguments, *others), {}, served=True)

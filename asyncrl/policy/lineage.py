"""Finds the earlier runs that a new training run or evaluation takes its weights or its dataset
from. They become the inputs in the new run's record, which `publish` and `rerun` follow."""

import shutil
from pathlib import Path

import msgspec

from asyncrl.config.dataset import find_dataset
from asyncrl.config.plan import Plan
from asyncrl.policy.weights import Origin
from asyncrl.runs import Run, env_code, index, tracking
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.record import Input, Kind, env_label
from asyncrl.runs.tracking import Label

_DATASET = "dataset"
_MAKER = "asyncrl-run.txt"
"""The file in a recorded dataset's folder that holds the id of the run which recorded it."""


def label_of(plan: Plan, kind: Kind, inputs: list[Input], data: dict[str, Path]) -> Label:
    """Describe a new run for its record. `data` are the files of `run.include`."""
    code = env_code.digest(plan.spec.source.code, data)
    env = env_label(plan.values["env"], code)
    if opponent := plan.config.eval.opponent:  # Scores against different bots do not compare.
        env += f" against {opponent}"
    return Label(kind, plan.name, env, list(map(_marked, inputs)))


def _marked(used: Input) -> Input:
    """Note whether an evaluated checkpoint is its run's last, which a resume would hide."""
    if used.role != "evaluated" or not used.file or not (folder := index.find(used.id)):
        return used
    saved = Checkpoints(folder).by_step()
    is_last = bool(saved) and saved[max(saved)] == folder / used.file
    if is_last and Run(folder).head.outcome.status == "finished":
        return msgspec.structs.replace(used, was_last=True)
    return used


def inputs_of(plan: Plan, origins: dict[str, Origin]) -> list[Input]:
    inputs = weights_inputs(plan, origins)
    if plan.offline and (note := find_dataset(plan.config.algo.dataset).parent / _MAKER).exists():
        id = note.read_text().strip()
        if index.is_prefix(id):
            inputs.append(Input(id, "algo.dataset", _DATASET))
    return inputs


def weights_inputs(plan: Plan, origins: dict[str, Origin]) -> list[Input]:
    named = plan.config.policies if isinstance(plan.config.policies, dict) else {}
    paths = {
        f"policies.{name}.init_from" if name in named and named[name].init_from else "init_from": x
        for name, (x, _) in origins.items()
    }
    return [each for key, path in paths.items() for each in tracking.checkpoint_input(path, key)]


def keep_dataset(dataset: Path, run: Path) -> None:
    """Mark a dataset with its recording's id, and copy it into that run to be published."""
    (dataset / _MAKER).write_text(Run(run).id + "\n")
    shutil.copytree(dataset, run / _DATASET)

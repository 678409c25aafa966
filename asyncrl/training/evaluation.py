"""One evaluation of a checkpoint, in this process."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from asyncrl import seeds
from asyncrl.launch.launcher import Job
from asyncrl.launch.program import open_launcher
from asyncrl.loops.video import check_can_write
from asyncrl.runs import Run, checkpoints
from asyncrl.runs.run import absolute
from asyncrl.training.compose import replace_env
from asyncrl.training.overrides import Override, apply
from asyncrl.training.plan import make_plan
from asyncrl.training.weights import check_fits, find_origins, swapped_policies, weights_of
from asyncrl.training.wiring import EVALUATION, evaluation_parts


class Evaluation:
    """Making one checks everything. `run` plays the episodes."""

    def __init__(
        self,
        run: Run,
        choice: str | int,
        changes: Sequence[Override],
        video: str | os.PathLike[str] | None = None,
    ) -> None:
        self._video = None if video is None else str(absolute(video))
        if video is not None:
            check_can_write(absolute(video))
        self._path = checkpoints.Checkpoints(run.dir).find(choice)
        self._saved = checkpoints.read(self._path)
        changes = [*replace_env(list(changes)), Override("launcher", "inline")]
        changes.append(Override("eval.video", video is not None))
        self.plan = make_plan(values := apply(run.config, changes), for_training=False)
        check_fits(self.plan, self._saved, self._path)
        for name, origin in find_origins(self.plan, swapped_policies(run.config, values)).items():
            weights_of(self._saved)[name] = weights_of(checkpoints.read(origin.path))[origin.policy]

    def run(self) -> dict[str, Any]:
        with contextlib.closing(open_launcher("inline")) as launcher, seeds.keeping_globals():
            seeds.seed_globals(seeds.derive(self.plan.config.seed, EVALUATION))
            parts = evaluation_parts(self.plan, self._saved, self._video)
            result = launcher.run(Job(parts, {EVALUATION}))[EVALUATION]
        steps = self._saved["progress"]["env_steps"]
        return result | {"checkpoint": str(self._path), "env_steps": steps}

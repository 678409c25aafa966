"""One stretch of training: from a new or resumed folder to its final status."""

import contextlib
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncrl import seeds
from asyncrl.config.compose import replace_env
from asyncrl.config.overrides import Override, apply
from asyncrl.config.plan import Plan
from asyncrl.config.trust import check_trained, config_of
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.extras import check_installed
from asyncrl.launch.launcher import Interrupt, Launcher
from asyncrl.launch.rendezvous import Meeting
from asyncrl.planning.planner import make_plan
from asyncrl.policy import lineage
from asyncrl.policy.weights import Origin, check_fits, find_origins, swapped_policies
from asyncrl.runs import (
    Run,
    checkpoints,
    digests,
    jobs,
    mlflow,
    modules,
    replay_file,
    tracking,
    wandb,
)
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.faults import Faults, count_faults
from asyncrl.runs.folder import locked, mark_failed, new_folder, saving, write_config, write_summary
from asyncrl.runs.metrics import CONVERSATIONS, MetricsFile, Row
from asyncrl.runs.record import Input
from asyncrl.runs.tensorboard import TensorBoardWriter
from asyncrl.seeds import keeping_globals
from asyncrl.training.attempt import Attempt, Restart, going_live
from asyncrl.training.display import Display
from asyncrl.training.metrics_logger import summarise
from asyncrl.training.progress import Progress
from asyncrl.training.wiring import job_of_node


@dataclass
class Session:
    """Making one checks everything and changes nothing. `run` does the rest."""

    plan: Plan
    folder: Path | None = None
    checkpoint: Path | None = None
    saved: Checkpoint = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    inputs: list[Input] = field(default_factory=list)
    data: dict[str, Path] = field(default_factory=dict)
    """The files of `run.include`."""

    @classmethod
    def new(cls, values: Mapping[str, Any], in_job: bool = False, root: Path = Path()) -> "Session":
        """A new run, whose `run.include` patterns are relative to `root`."""
        plan, data = make_plan(values, in_job=in_job), dict[str, Path]()
        for pattern in plan.config.run.include:
            if not (files := modules.included(pattern, root)):
                raise ConfigError(f"run.include={pattern} matches no file in {root.absolute()}.")
            data |= files
        origins = find_origins(plan)
        return cls(plan, origins=origins, inputs=lineage.inputs_of(plan, origins), data=data)

    def __post_init__(self) -> None:
        if url := self.plan.config.run.mlflow:
            mlflow.check_url(url, "run.mlflow")
            check_installed("mlflow", "run.mlflow")
        if project := self.plan.config.run.wandb:
            wandb.check_project(project, "run.wandb")

    @classmethod
    def resumed(
        cls, run: Run, overrides: Sequence[Override], choice: str | int, in_job: bool = False
    ) -> "Session":
        check_trained(run)
        if not in_job and (live := jobs.live(run.dir)):
            fix = f"To stop it first: asyncrl cancel {_quote(run)}"
            if jobs.are_ending(live):
                fix = "SLURM is ending it, so try again in a moment."
            raise ConfigError(f"{run.dir} is still live, as job {' and '.join(live)}. {fix}")
        for override in overrides:
            if override.key in ("algo", "env", "run.dir", "init_from"):
                raise ConfigError(
                    f"A resumed run keeps its {override.key}. To change that, start a new run "
                    f"from its weights: asyncrl train init_from={run.dir} ..."
                )
        if not jobs.is_held(run.dir):
            with saving(run.dir):
                pass
        run.summary  # noqa: B018 - Refuses a format that this version cannot write.
        values = apply(config_of(run), replace_env(list(overrides)))
        values = apply(values, [Override("run.dir", str(run.dir))])
        for name in swapped_policies(run.config, values):
            raise ConfigError(
                f"A resumed run keeps the weights of {name}. To change them, start a new run with "
                f"init_from={run.dir} and policies.{name}.init_from."
            )
        if not Checkpoints(run.dir).by_step() and choice == "last":
            # It ended before its first checkpoint.
            session = cls.new(values, in_job, run.dir / modules.FOLDER)
        else:
            path = Checkpoints(run.dir).find(choice)
            session = cls(
                make_plan(values, in_job=in_job), checkpoint=path, saved=checkpoints.read(path)
            )
            check_fits(session.plan, session.saved, path)
            if session.plan.off_policy:
                session.plan.notes.append(_replay_note(run, session))
        session.folder = run.dir
        return session

    def already_ended(self, say: Callable[[str], None]) -> Run | None:
        """The run, marked as finished, if it is resumed with nothing left to do."""
        progress = Progress(**self.saved.get("progress", {}))
        if not (self.folder and (reason := progress.reason_to_stop(self.plan.config.stop))):
            return None
        lower = reason == "stop.score" and self.plan.config.stop.mode == "min"
        say(
            f"{self.folder} has already met {reason}, at {progress.env_steps:,} steps. "
            f"To train on, resume it with a {'lower' if lower else 'higher'} {reason}."
        )
        with locked(self.folder):
            summary = Run(self.folder).summary
            if summary["status"] != "finished" and summary["env_steps"] == progress.env_steps:
                write_summary(self.folder, summary | {"status": "finished", "stopped_by": reason})
        return Run(self.folder)

    def run(self, launcher: Launcher, display: Display) -> Run:
        if ended := self.already_ended(display.say):
            return ended
        plan, config = self.plan, self.plan.config
        progress = Progress(**self.saved.get("progress", {}))
        fresh, began = self.folder is None, progress.env_steps
        folder = self.folder = self.folder or new_folder(config.run.dir, plan.name)
        plan.values["run"]["dir"] = str(folder)
        with locked(folder), going_live(folder), contextlib.ExitStack() as stack:
            previous = None if fresh else Run(folder).config
            self.track(folder)
            write_summary(folder, summarise(folder, plan, "running", progress))
            write_config(folder, plan.values)
            stack.enter_context(_present(folder))
            stack.enter_context(mlflow.mirroring(folder, config.run.mlflow))
            stack.enter_context(wandb.mirroring(folder, config.run.wandb))
            stack.callback(tracking.seal, folder)
            (folder / "logs").mkdir(exist_ok=True)
            faults = Faults(folder, config.faults.restarts)
            try:
                with _recording_status(Run(folder)), Interrupt(), keeping_globals():
                    while not self._try_once(launcher, display, faults):
                        if paths := list(Checkpoints(folder).by_step().values()):
                            self.checkpoint, self.saved = paths[-1], checkpoints.read(paths[-1])
            except PartFailed:
                # Overrides that never trained a step must not spoil a run that worked.
                if previous and max(Checkpoints(folder).by_step(), default=0) == began:
                    write_config(folder, previous)
                raise
            finally:  # An env may have raised after the learner's last summary.
                with contextlib.suppress(OSError):
                    if (summary := Run(folder).summary)["restarts"] != count_faults(folder):
                        write_summary(folder, summary | {"restarts": count_faults(folder)})
        display.finish(Run(folder).summary)
        return Run(folder)

    def track(self, folder: Path) -> None:
        plan = self.plan
        data = modules.data_files(plan.config.run.include, folder) | self.data
        tracking.begin(folder, lineage.label_of(plan, "training", self.inputs, data))
        tracking.keep_used(folder, [origin.path for origin in self.origins.values()])
        modules.save(modules.find(plan.values) | self.data, folder)

    def rewind(self) -> tuple[Progress, list[Row]]:
        """Set aside what came after the checkpoint. Gives its progress, and the metrics so far."""
        assert self.folder
        progress = Progress(**self.saved.get("progress", {}))
        earlier = MetricsFile(self.folder).rewind(progress.env_steps)
        if (self.folder / CONVERSATIONS).exists():
            MetricsFile(self.folder, CONVERSATIONS).rewind(progress.env_steps)
        digests.rewind(self.folder, progress.updates)
        progress.best_score = Checkpoints(self.folder).rewind(progress.env_steps, self.plan.values)
        return progress, earlier

    def _try_once(self, launcher: Launcher, display: Display, faults: Faults) -> bool:
        """Make one attempt. False means that another must start from the last checkpoint."""
        plan, folder, (progress, earlier) = self.plan, faults.run, self.rewind()
        write_summary(folder, summarise(folder, plan, "running", progress))
        # Another seed after a resume or a fault, or the envs would replay the same episodes.
        seed = seeds.derive(
            plan.config.seed, progress.env_steps, *filter(None, [count_faults(folder)])
        )
        attempt = Attempt(plan, folder, progress, self.checkpoint or self.origins, faults, seed)
        metrics, tensorboard = MetricsFile(folder), TensorBoardWriter(folder, progress.env_steps)
        metrics.read_new()
        (conversations := MetricsFile(folder, CONVERSATIONS)).read_new()
        display.start(plan, folder, earlier, progress.env_steps)

        def follow() -> None:
            (folder / "config.yaml").stat()  # The run ends as soon as its folder has gone.
            for row in metrics.read_new():
                tensorboard.add(row)
                display.show(row)
            for row in conversations.read_new():
                tensorboard.add_conversation(row)

        try:
            attempt.folder.mkdir(0o700)
            job = job_of_node(attempt, 0, self.saved)
            job.on_tick = follow
            if attempt.network:
                Meeting(attempt.folder).host(attempt, job)  # Other machines may now join.
            launcher.run(job)
        except Restart:
            if Interrupt.pending():
                raise KeyboardInterrupt from None
            return False
        finally:
            shutil.rmtree(attempt.folder, ignore_errors=True)
            with contextlib.closing(tensorboard), contextlib.closing(display):
                follow()
        return True


def _replay_note(run: Run, session: Session) -> str:
    plan, steps = session.plan, session.saved["progress"]["env_steps"]
    shards = range(plan.config.replay.shards)
    each = [replay_file.ReplayFiles(run.dir, plan.values, steps, shard) for shard in shards]
    for files in each:
        files.check()
    if all(files.objection for files in each):
        reason = each[0].objection
        refill, last = plan.config.algo.learning_starts, plan.config.stop.steps
        idle = " That leaves no steps to learn from." if last and last <= steps + refill else ""
        return f"Replay refills for {refill:,} steps first: {reason}.{idle}"
    empty = (f" Shard {i} starts empty: {x.objection}." for i, x in enumerate(each) if x.objection)
    source = f"its {len(each)} shards' files" if each[1:] else replay_file.NAME
    return f"The replay buffer starts from {source}.{''.join(empty)}"


@contextlib.contextmanager
def _present(folder: Path) -> Iterator[None]:
    """Whatever fails first for the lack of the folder, this names the cause."""
    try:
        yield
    except Exception:
        if (folder / "config.yaml").exists():
            raise
        raise PartFailed(
            f"The run folder {folder} vanished: it was moved or deleted during the run. "
            "If it was moved, go on from its last checkpoint with: asyncrl resume NEW_FOLDER"
        ) from None


@contextlib.contextmanager
def _recording_status(run: Run) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError):
        if run.summary["status"] == "running":
            write_summary(run.dir, run.summary | {"status": "interrupted"})
        saved = Checkpoints(run.dir).by_step()
        at = f"Saved at step {max(saved):,}" if saved else "Nothing was trained yet"
        raise KeyboardInterrupt(f"{at}. To go on: asyncrl resume {_quote(run)}") from None
    except Exception as error:
        mark_failed(run.dir, run.summary | {"restarts": count_faults(run.dir)}, error)
        raise


def _quote(run: Run) -> str:
    return shlex.quote(str(run.dir))

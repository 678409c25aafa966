"""What a run needs to know about a kind of algorithm. Its `Trainer` and wiring ask only this."""

import inspect
from typing import Any, ClassVar

import numpy as np

from asyncrl import seeds
from asyncrl.actors.evaluator import Evaluator
from asyncrl.actors.model_server import ModelServer
from asyncrl.actors.runner import LoopRunner
from asyncrl.actors.runners import runner_for
from asyncrl.attributes import Attributes
from asyncrl.attributes.kinds import home_of
from asyncrl.config.plan import Plan
from asyncrl.config.schema import Config
from asyncrl.construction import construct
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import ChangeLog
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.families import collector, source, split, tensor_collector
from asyncrl.learners import Learner
from asyncrl.learners.own_state import parts_of
from asyncrl.rpc import Handle
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.services import Services
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.tally import Tally


class Family:
    """Says how to build an algorithm's source of batches, its agents and its model server.

    ```
    class Regression(asyncrl.Learner):
        class Family(asyncrl.Family):
            Source = Simulated
    ```

    The run has actors only if `Source` is a `LoopSource`. Its settings then need `rollout` and
    `max_lag`, as those of an `OnPolicyLearner` have.
    """

    Source: ClassVar[type[source.Source]] = source.Source
    Server: ClassVar[type[ModelServer]] = ModelServer
    Collector: ClassVar[type[collector.Collector]] = collector.Collector
    TensorCollector: ClassVar[type] = tensor_collector.TensorCollector
    off_policy: ClassVar[bool] = False
    """Whether the algorithm can learn from actions that its model did not choose."""
    round_key: ClassVar[str] = "batch_size"
    """The setting that has the env steps of a round."""
    rollout_key: ClassVar[str] = "rollout"
    """The setting that has the size of a fragment."""

    @property
    def has_loops(self) -> bool:
        return issubclass(self.Source, source.LoopSource)

    def check(self, algorithm: str, config: Config) -> None:
        """Refuse a family that could not run, before any work starts."""
        is_source = isinstance(self.Source, type) and issubclass(self.Source, source.Source)
        if not is_source or (take := self.Source.take) is source.Source.take:
            raise ConfigError(
                f"{algorithm}.Family.Source must be a subclass of asyncrl.Source that defines take."
            )
        if not (
            inspect.iscoroutinefunction(take) and inspect.isasyncgenfunction(self.Source.updates)
        ):
            raise ConfigError(
                f"{self.Source.__name__}.take must be an `async def`, and its updates an "
                "`async def` that yields."
            )
        for key in (self.rollout_key, self.round_key, "max_lag") if self.has_loops else ():
            if not hasattr(config.algo, key):
                raise ConfigError(f"{algorithm} has Loops, so its Config needs a setting {key}.")

    def runner(self, env: EnvSource) -> type[LoopRunner]:
        """What makes and runs the Loops and their agents, in training and in evaluation."""
        return runner_for(env)

    def evaluator(self, plan: Plan) -> tuple[type[Evaluator], str, int]:
        """The evaluator's class, its device and its threads."""
        return Evaluator, "cpu", 1

    def objection_to_tensors(self, config: Config) -> str | None:
        """The setting that keeps the learner from running the Loop of an env of tensors itself."""
        reasons = {
            "env.life_terminal": config.env.life_terminal,
            "actors.processes": config.actors.processes > 1,
            "learners.count": config.learners.count > 1,
            "network.listen": config.network.listen,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def can_split(self, algorithm: type[Learner]) -> bool:
        """Whether fragments may go straight to the learner's ranks, so that none sees them all."""
        usual = self.Source is source.LoopSource and self.Collector is collector.Collector
        return usual and algorithm.shard_axis is Learner.shard_axis

    def make_collector(self, setup: source.Setup) -> collector.Collector:
        kind = split.SplitCollector if setup.plan.splits_rounds else self.Collector
        return kind(setup, self.runner(setup.plan.spec.source).format)

    def make_source(
        self,
        setup: source.Setup,
        learner: Any,
        saved: Checkpoint,
        changes: ChangeLog,
        server: Handle | None,
    ) -> source.Source:
        """`server` is the part that has the collector, unless the learner is to have it."""
        plan, spec = setup.plan, setup.plan.spec
        attributes = {
            "learner": learner,
            "algo": plan.config.algo,
            "spaces": spec.model.spaces,
            "make_env": lambda: spec.source.make(EnvRequest(0))[0],
            "np_random": np.random.default_rng(seeds.derive(setup.seed, "source")),
            "services": Services(spec.services),
            "run_dir": setup.run_dir,
            "_setup": setup,
            "_tally": Tally(),
        }
        if plan.steps_in_learner:
            attributes["_collector"] = self.TensorCollector(setup, learner, saved, changes)
        elif self.has_loops:
            attributes["_collector"] = server or self.make_collector(setup)
        made: Any = construct(split.SplitSource if plan.splits_rounds else self.Source, attributes)
        if has_state(self.Source):
            made._saver, load = made.state_dict, made.load_state_dict
        elif home_of(self.Source) != "asyncrl":
            ours = [*attributes, "_saver", "_has_round"]
            own = Attributes(made, ours, given=lambda: attributes | parts_of(learner), trusted=True)
            made._saver, load = lambda: own.state_dict()["changed"], own.load
        if made._saver and "source" in saved:
            load(saved["source"])
        return made


class OnPolicyFamily(Family):
    """Each round is a batch of fresh fragments, which is trained on once."""

    Source = source.LoopSource

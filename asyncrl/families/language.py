"""The family of `LanguageLearner`. Its fragments are groups of conversations."""

import time

from asyncrl.actors.evaluator import Evaluator, TextEvaluator
from asyncrl.actors.model_server import LanguageServer
from asyncrl.actors.runner import LoopRunner
from asyncrl.actors.runners import TextRunner
from asyncrl.compute import devices
from asyncrl.config.layout import EVALUATOR
from asyncrl.config.plan import Plan
from asyncrl.envs.source import EnvSource
from asyncrl.families.collector import Collector
from asyncrl.families.family import OnPolicyFamily
from asyncrl.families.source import Setup
from asyncrl.records import Round
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.runs.metrics import CONVERSATIONS, MetricsFile

_LEAST_SECONDS_PER_SAMPLE = 5.0


class GroupCollector(Collector):
    """Now and then it writes the best and the worst conversation of a group, for people to read."""

    def __init__(self, setup: Setup, fragments: FragmentFormat) -> None:
        super().__init__(setup, fragments)
        self._samples, self._env_steps = MetricsFile(setup.run_dir, CONVERSATIONS), setup.env_steps
        self._began = self._due = time.monotonic()

    def _show(self, fragments: list[Fragment], taken: Round) -> None:
        self._env_steps += taken.env_steps
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + max(_LEAST_SECONDS_PER_SAMPLE, (now - self._began) / 100)
        group = [x for x in fragments[0].steps if x.tokens] or fragments[0].steps
        for rank, choose in {"best": max, "worst": min}.items():
            chosen = choose(group, key=lambda x: (not x.failed, x.reward))
            row = {"env_steps": self._env_steps, "rank": rank, "reward": chosen.reward}
            self._samples.append(row | {"messages": chosen.messages})


class LanguageFamily(OnPolicyFamily):
    """Replies are generated on a server, and each round is a batch of groups of episodes."""

    Server, Collector, rollout_key = LanguageServer, GroupCollector, "group_size"

    def runner(self, env: EnvSource) -> type[LoopRunner]:
        return TextRunner

    def evaluator(self, plan: Plan) -> tuple[type[Evaluator], str, int]:
        device = devices.deal(plan.device, plan.layout().turn_of(EVALUATOR))
        return TextEvaluator, device, plan.threads

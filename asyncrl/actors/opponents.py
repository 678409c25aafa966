"""The frozen policies that a Learner has added during its run, as one process plays them."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Mapping

from asyncrl import seeds
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.publication import Publication
from asyncrl.actors.spec import ActorSpec
from asyncrl.models.inference import Acting, Inference
from asyncrl.rpc.shared import SharedFile


@dataclasses.dataclass
class Opponent:
    client: InferenceClient
    agents: list[Hashable]
    """The agents that it can play."""


Pool = dict[str, Opponent]


class Opponents:
    """An opponent's weights are fixed. If the Learner changes them, it becomes a new opponent."""

    def __init__(
        self, spec: ActorSpec, connect: Callable[[ActorSpec, str, Inference], InferenceClient]
    ) -> None:
        self._spec, self._connect = spec, connect
        self._pools: dict[int, Pool] = {}
        self._known = weakref.WeakValueDictionary[tuple[str, str], Opponent]()

    def at(self, version: int | None) -> Pool:
        """The pool that was published with that version, or the latest pool."""
        return self._pools[max(self._pools) if version is None else version] if self._pools else {}

    def held(self) -> dict[tuple[str, str], Opponent]:
        """The opponents that are in use, by id and digest."""
        return dict(self._known)

    def receive(self, news: Publication, acting: Mapping[str, Acting]) -> None:
        """An opponent acts as the policy whose model it has, but in float32 and not compiled."""
        pool = {}
        for name, (like, digest) in news.opponents.items():
            pool[name] = self._known.get((name, digest)) or self._build(
                name, like, acting[like], news.version, news.weights[name]
            )
            self._known[name, digest] = pool[name]
        kept = {version: x for version, x in self._pools.items() if version >= news.oldest}
        self._pools = kept | {news.version: pool}

    def _build(
        self, name: str, like: str, acting: Acting, version: int, weights: SharedFile
    ) -> Opponent:
        spec, model, blocks = self._spec, self._spec.models[like], acting.blocks
        blocks = blocks and blocks._replace(seed=seeds.derive(blocks.seed, name))
        with seeds.keeping_globals():
            inference = Inference(model.build(), Acting("cpu", acting.deterministic, blocks=blocks))
        inference.load(version, weights)
        agents = [agent for agent, spaces in spec.source.agents.items() if spaces == model.spaces]
        spec = dataclasses.replace(spec, models={name: model}, players={name: agents})
        return Opponent(self._connect(spec, name, inference), agents)

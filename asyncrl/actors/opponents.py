"""The policies that a Learner has added during its run, as one process plays them."""

import asyncio
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from asyncrl import seeds
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.spec import ActorSpec
from asyncrl.models.inference import Inference, Weights
from asyncrl.models.repeatable import Blocks, make_inference
from asyncrl.rpc import Handle

Listing = Mapping[str, tuple[str, str]]
"""By id: the run's own policy that it has the model of, and a digest of its weights."""


@dataclasses.dataclass
class Opponent:
    client: InferenceClient
    agents: list[Any]
    """Those that it can play."""


Pool = dict[str, Opponent]


class Opponents:
    """Each has fixed weights. One whose weights change is a new one under the same id."""

    def __init__(
        self, spec: ActorSpec, connect: Callable[[ActorSpec, str, Inference], InferenceClient]
    ) -> None:
        self._spec, self._connect = spec, connect
        self._pools: dict[int, Pool] = {}
        self._known = weakref.WeakValueDictionary[tuple[str, str], Opponent]()
        self._arrived = asyncio.Event()

    def at(self, version: int | None) -> Pool:
        """The pool of that version of the weights, or the latest."""
        return self._pools[max(self._pools) if version is None else version] if self._pools else {}

    async def wait_for(self, version: int) -> None:
        while max(self._pools, default=-1) < version:
            await self._arrived.wait()

    async def follow(self, learner: Handle, blocks: Mapping[str, Blocks]) -> NoReturn:
        while True:
            held = dict(self._known)  # Or one might go while the learner leaves it out.
            have = max(self._pools, default=-1)
            version, listing, weights, oldest = await learner.opponents(have, list(held))
            self._pools = {key: x for key, x in self._pools.items() if key >= oldest}
            self.receive(version, listing, weights, blocks)

    def receive(
        self,
        version: int,
        listing: Listing,
        weights: Mapping[str, Weights],
        blocks: Mapping[str, Blocks],
        deterministic: bool = False,
    ) -> None:
        pool = self._pools[version] = {}
        for name, (like, digest) in listing.items():
            if not (opponent := self._known.get((name, digest))):
                own = blocks.get(like)
                own = own and own._replace(seed=seeds.derive(own.seed, name))
                with seeds.keeping_globals():
                    model = self._spec.models[like].build()
                inference = make_inference(model, own, "cpu", deterministic)
                inference.load(version, weights[name])
                opponent = self._known[name, digest] = self._seat(name, like, inference)
            pool[name] = opponent
        self._arrived.set()
        self._arrived.clear()

    def _seat(self, name: str, like: str, inference: Inference) -> Opponent:
        spec, model = self._spec, self._spec.models[like]
        agents = [agent for agent, spaces in spec.source.agents.items() if spaces == model.spaces]
        spec = dataclasses.replace(spec, models={name: model}, players={name: agents})
        return Opponent(self._connect(spec, name, inference), agents)

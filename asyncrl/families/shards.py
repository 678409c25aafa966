"""Replay in several parts, under `replay.shards`. Neither fragments nor samples pass through one.

A Loop's fragments always go to the same shard, so that its episodes are whole there. The learner
decides when they are inserted and how many rows each shard draws, and each of its ranks fetches its
own rows from the shards.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from asyncrl import seeds
from asyncrl.config.layout import LEARNER, REPLAY, numbered
from asyncrl.config.plan import Plan
from asyncrl.data import Batch, Nest, concatenate, leaves, length, take
from asyncrl.families.collector import Collector
from asyncrl.families.depot import OUTLINE, Depot
from asyncrl.families.replay_store import ReplayStore, checked_samples
from asyncrl.families.source import Setup
from asyncrl.learners import OffPolicyLearner
from asyncrl.learners.distributed.group import Shards
from asyncrl.learners.learner import has_bonus
from asyncrl.records import Round
from asyncrl.replay.draws import Draw, row_axis, weight_factors
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.codec import lend, record
from asyncrl.rpc.tasks import together

_LARGE_STEP_BYTES = 2048
_ONE_IN, _MOST_CHOSEN = 16, 32
"""Of images and other large observations, the learner gets so few for the normaliser."""


@record
class Stock(NamedTuple):
    """What the learner must know of one policy's buffer in one shard."""

    mass: float
    greatest_priority: float


@record
class Order(NamedTuple):
    """Tells a rank which rows the shards have drawn for it. Both dicts are by policy."""

    key: int
    draws: dict[str, Draw]
    factors: dict[str, np.ndarray]


@dataclass
class ShardedRound(Round):
    few_obs: dict[str, Nest] = field(default_factory=dict)
    """By policy, a few of the observations, if they are large and `batches` has none."""


class ReplayShard(Depot, ReplayStore):
    """Its steps' ids leave it as `id * shards + shard`, so that they are unique in the run."""

    def __init__(
        self, setup: Setup, fragments: FragmentFormat, learner: Handle, shard: int
    ) -> None:
        Depot.__init__(self, fragments, learner, outline_for(setup.plan))
        ReplayStore.__init__(self, setup, shard)
        self._shard, self._shards = shard, setup.plan.config.replay.shards
        self._sends_a_few = self._outline == OUTLINE
        self._random = np.random.default_rng(seeds.derive(setup.seed, "images", shard))
        self._pieces: dict[tuple[int, int], dict[str, Batch]] = {}
        """By the key of their order and by rank, the rows that have yet to be fetched."""

    @remote
    async def stock(self) -> dict[str, Stock]:
        return {key: Stock(x.mass, x.greatest_priority) for key, x in self._buffers.items()}

    @remote
    async def keep(
        self, keys: list[int], greatest: dict[str, float]
    ) -> tuple[dict[str, Stock], dict[str, list[Nest]]]:
        """Insert those fragments. It gives the new stock, and any observations for the learner."""
        for policy, priority in greatest.items():
            self._buffers[policy].greatest_priority = priority
        few_obs: dict[str, list[Nest]] = {}
        for fragments in _with_no_loop_twice(self._remove(keys)):
            blocks = list(self._format.blocks(fragments))
            await self._insert(blocks)
            for policy, block in blocks if self._sends_a_few else ():
                few_obs.setdefault(policy, []).append(self._few_of(block))
        return await self.stock(), {key: x[-_MOST_CHOSEN:] for key, x in few_obs.items()}

    @remote
    async def draw(self, key: int, draws: dict[str, Draw], beta: float) -> dict[str, list[float]]:
        """Draw this shard's rows. It gives the least chance among those of each minibatch."""
        return await self._sampled(
            lambda: {k: self._draw(key, k, x, beta) for k, x in draws.items()}
        )

    @remote
    async def pieces(self, key: int, rank: int) -> dict[str, Batch]:
        return {k: x.map(lend) for k, x in self._pieces.pop((key, rank)).items()}

    @remote
    async def prioritize(
        self, by_policy: dict[str, tuple[np.ndarray, np.ndarray]]
    ) -> dict[str, Stock]:
        await self.update_priorities(by_policy)
        return await self.stock()

    def _draw(self, key: int, policy: str, draw: Draw, beta: float) -> list[float]:
        buffer, sampler = self._buffers[policy], self._samplers.get(policy)
        least, each = list[float](), list[Nest]()
        for size in draw.sizes(self._shard):
            buffer.least_chance = math.inf
            if size and sampler:
                each += checked_samples(sampler, [size], beta)
                _check_rows(type(sampler).__name__, each[-1], size)
            elif size:
                each.append(buffer.draw(size, beta=beta))
            least.append(buffer.least_chance)
        if not each:
            return least
        if sampler:
            rows = Batch(concatenate(each, row_axis(each[0])))
        else:
            ids, weight = concatenate(each)
            rows = Batch(buffer.read(ids), weight=weight)
        if "id" in rows:
            rows.id = np.where(rows.id < 0, rows.id, rows.id * self._shards + self._shard)
        for rank, piece in draw.split(self._shard, rows).items():
            self._pieces.setdefault((key, rank), {})[policy] = piece
        return least

    def _few_of(self, block: Batch) -> Nest:
        times, columns = np.nonzero(block.get("valid", np.ones(block.reward.shape, bool)))
        count = min(math.ceil(len(times) / _ONE_IN), _MOST_CHOSEN)
        chosen = self._random.choice(len(times), count, replace=False)
        return take(block.obs, (times[chosen], columns[chosen]))


class RankOfShards(Remote):
    """A rank of the learner, as far as it fetches its rows from the shards."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._rank, self._shards = rank, shards_of(plan)
        self.samples: dict[int, dict[str, Batch]] = {}
        """By the key of their order, the minibatches that have yet to be trained on."""

    @remote
    async def fetch(self, order: Order) -> None:
        used = {k: set(x.shards_for(self._rank).ravel().tolist()) for k, x in order.draws.items()}
        numbers = sorted(set().union(*used.values()))
        replies = await together(*(self._shards[x].pieces(order.key, self._rank) for x in numbers))
        self.samples[order.key] = {
            policy: draw.join(
                self._rank,
                [Batch(x[policy]) for x in replies if policy in x],
                order.factors[policy],
            )
            for policy, draw in order.draws.items()
            if used[policy]
        }


class ShardCollector(Collector):
    """It has only outlines of fragments, and offers what a `ReplayStore` does by asking shards."""

    def __init__(self, setup: Setup, fragments: FragmentFormat) -> None:
        super().__init__(setup, fragments)
        plan = setup.plan
        self._shards, self._own_rank = shards_of(plan), RankOfShards(plan, 0)
        others = range(1, plan.config.learners.count)
        self._ranks: list[Any] = [Handle(numbered(LEARNER, x), RankOfShards) for x in others]
        self._policies, self._outline = plan.spec.trained, outline_for(plan)
        self._random = np.random.default_rng(seeds.derive(setup.seed, "shards"))
        self._stocks: list[dict[str, Stock]] = []
        self._keys = itertools.count()

    async def restored(self) -> int:
        self._stocks = await together(*(shard.stock() for shard in self._shards))
        return sum(await together(*(shard.restored() for shard in self._shards)))

    async def sample(self, count: int, size: int, beta: float) -> dict[str, Batch]:
        key, ranks, draws = next(self._keys), len(self._ranks) + 1, {}
        for policy in self._policies:
            if any(masses := [stock[policy].mass for stock in self._stocks]):
                draws[policy] = Draw.choose(masses, count, size, ranks, self._random)
        least = await together(*(shard.draw(key, draws, beta) for shard in self._shards))
        factors = {k: weight_factors(np.transpose([x[k] for x in least]), beta) for k in draws}
        order = Order(key, draws, factors)
        await together(*(rank.fetch(order) for rank in (self._own_rank, *self._ranks)))
        own = self._own_rank.samples.pop(key)
        return Shards(own, [key] * len(self._ranks)) if self._ranks else own

    async def update_priorities(self, by_policy: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
        own: list[dict[str, object]] = [{} for _ in self._shards]
        for policy, (ids, priorities) in by_policy.items():
            within, shards = np.divmod(ids, len(own))
            for shard, updates in enumerate(own):
                updates[policy] = within[shards == shard], priorities[shards == shard]
        calls = (shard.prioritize(x) for shard, x in zip(self._shards, own, strict=True))
        self._stocks = await together(*calls)

    async def sampler_states(self) -> dict[str, object]:
        each = await together(*(shard.sampler_states() for shard in self._shards))
        return {key: state for states in each for key, state in states.items()}

    async def mark(self, env_steps: int) -> None:
        await together(*(shard.mark(env_steps) for shard in self._shards))

    async def save(self, env_steps: int) -> None:
        await together(*(shard.save(env_steps) for shard in self._shards))

    async def _join(self, fragments: list[Fragment]) -> Round:
        greatest = {k: max(x[k].greatest_priority for x in self._stocks) for k in self._policies}
        keys: dict[int, list[int]] = {}
        for fragment in fragments:
            keys.setdefault(fragment.label.taker, []).append(fragment.label.key)
        replies = await together(*(self._shards[k].keep(x, greatest) for k, x in keys.items()))
        few_obs: dict[str, list[Nest]] = {}
        for shard, (stock, own) in zip(keys, replies, strict=True):
            self._stocks[shard] = stock
            for policy, each in own.items():
                few_obs.setdefault(policy, []).extend(each)
        joined = self._format.join(fragments)
        for batch in joined.batches.values() if self._outline else ():
            # An empty `action_mask` stays, since the run notes which policies have masks.
            for name in batch.keys() - {*(self._outline or ()), "action_mask"}:
                del batch[name]
        few_obs = {k: x for k, each in few_obs.items() if length(x := concatenate(each))}
        return ShardedRound(**vars(joined), few_obs=few_obs)


def shards_of(plan: Plan) -> list[Handle]:
    return [Handle(numbered(REPLAY, x), ReplayShard) for x in range(plan.config.replay.shards)]


def outline_for(plan: Plan) -> tuple[str, ...] | None:
    """The fields of new steps that the learner reads. A user's code may read any of them."""
    algorithm: Any = plan.algorithm
    needs_bonus = has_bonus(algorithm) and plan.config.algo.normalize_reward
    if needs_bonus or algorithm.observe is not OffPolicyLearner.observe or algorithm.Family:
        return None
    are_large = plan.sees_images or plan.step_bytes > _LARGE_STEP_BYTES
    return OUTLINE if are_large else (*OUTLINE, "obs")


def _with_no_loop_twice(fragments: Sequence[Fragment]) -> Iterator[list[Fragment]]:
    """Runs of the fragments, each of which replay can take side by side."""
    run: dict[int, Fragment] = {}
    for fragment in fragments:
        if fragment.label.loop in run:
            yield list(run.values())
            run = {}
        run[fragment.label.loop] = fragment
    yield list(run.values())


def _check_rows(sampler: str, batch: Batch, size: int) -> None:
    axis = row_axis(batch)
    for path, array in leaves(batch, "batch"):
        if np.shape(array)[axis : axis + 1] != (size,):
            raise ValueError(
                f"With replay.shards, {sampler}.sample must give as many rows as it is asked for, "
                f"on the last axis of reward. For {size} rows, {path} is {list(np.shape(array))}."
            )

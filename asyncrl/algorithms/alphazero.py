"""AlphaZero (Silver et al. 2018): a network learns to predict what a search with it finds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Discrete
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.data import Batch, Step
from asyncrl.envs.openspiel import Observation, OpenSpielEnv
from asyncrl.errors import ConfigError
from asyncrl.learners import OffPolicyLearner
from asyncrl.loops import Loop
from asyncrl.loops.tree_search import SearchResult, gumbel_search
from asyncrl.models import Float32Linear, OffPolicyModel
from asyncrl.models.boards import BoardEncoder
from asyncrl.models.distributions import Categorical
from asyncrl.settings import setting

if TYPE_CHECKING:
    import pyspiel


class PolicyValueNetwork(OffPolicyModel):
    """`model(obs)` gives a policy over the legal moves, and the value for the player to move."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(self.observation_space, Dict) and isinstance(self.action_space, Discrete)
        shape, actions = self.observation_space["observation"].shape or (), int(self.action_space.n)
        self.reads_board = len(shape) == 3 and bool(self.algo.channels) and not self.config.encoder
        self.encoder = (
            BoardEncoder(shape, actions, self.algo.channels, self.config)
            if self.reads_board
            else self.make_encoder()
        )
        self.policy_head = self.make_policy_head(self.encoder.size)
        # A value for each seat, since most games show both players the same board.
        self.value_head = Float32Linear(self.encoder.size, 2)

    def forward(self, obs: dict[str, Tensor]) -> tuple[Categorical, Tensor]:
        features = self.encoder(obs if self.reads_board else self.preprocess(obs))
        value = self.value_head(features).gather(1, obs["player"][:, None]).squeeze(1)
        return self.policy_head(features, obs["action_mask"].bool()), value

    def predict(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """What the search asks about a position."""
        policy, value = self(inputs.obs)
        return policy.probs, value

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Tensor]:
        """A move with no search, for a loaded or exported policy."""
        policy = self.distribution(inputs)
        return {"action": policy.mode() if deterministic else policy.sample()}

    def distribution(self, inputs: Batch) -> Categorical:
        return self(inputs.obs)[0]

    def value(self, inputs: Batch) -> Tensor:
        return self(inputs.obs)[1]


class Move(NamedTuple):
    before: Step
    found: SearchResult
    after: Step


class AlphaZeroLoop(Loop):
    """Searches for each move of a game, and stores the moves when the game's outcome is known."""

    env: OpenSpielEnv
    algo: "AlphaZero.Config"

    async def run_episode(self) -> None:
        step = await self.reset()
        if self.training:
            step = await self.play_opening(step)
        moves = []
        while not step.done:
            found = await self.search()
            moves.append(Move(step, found, step := await self.step(found.action)))
        if self.training:
            await self.store_game(moves)

    async def play_opening(self, step: Step) -> Step:
        """Random moves, which lead to positions that the agent would never reach by itself."""
        for _ in range(self.np_random.integers(self.algo.opening_moves + 1)):
            action = self.np_random.choice(self.env.state.legal_actions())
            if step.done or self.env.state.child(action).is_terminal():
                break  # A game that ended here would teach nothing.
            step = await self.step(action)
        return step

    async def search(self) -> SearchResult:
        algo = self.algo
        simulations = algo.simulations if self.training else algo.eval_simulations
        noise = None if self.agent.deterministic else self.np_random
        return await gumbel_search(self.env, self.predict, simulations, algo.candidates, noise)

    async def predict(self, obs: Observation) -> tuple[np.ndarray, float]:
        return await self.agent.query("predict", {"obs": obs})

    async def store_game(self, moves: list[Move]) -> None:
        """A move's value target is the lambda return over the values that later searches found.

        Rewards are the first player's, so the return is too until it is stored.
        """
        targets, future = [], 0.0
        if moves and not moves[-1].after.terminated:  # `env.max_steps` has cut the game short.
            future = sign_of(moves[-1].after) * (await self.search()).value
        for before, found, after in reversed(moves):
            future += after.reward
            targets.append(sign_of(before) * future)
            searched = sign_of(before) * found.value
            future = searched + self.algo.trace_lambda * (future - searched)
        for (before, found, after), target in zip(moves, reversed(targets), strict=True):
            extras = {"policy": found.policy, "value": np.float32(target)}
            await self.agent.store(before, found.action, after, extras=extras)


def sign_of(step: Step) -> int:
    """The factor between the first player's return and that of the player who has the turn."""
    return -1 if step.obs["player"] else 1


C = TypeVar("C", bound="AlphaZero.Config", default="AlphaZero.Config")
M = TypeVar("M", bound=OffPolicyModel, default=PolicyValueNetwork)


class AlphaZero(OffPolicyLearner[C, M]):
    @dataclass
    class Config(OffPolicyLearner.Config):
        simulations: int = setting(32, "Simulations for each move of training.", ge=2, le=10**6)
        eval_simulations: int = setting(
            400, "Simulations for each move of evaluation; 0 plays the network's move.", ge=0
        )
        candidates: int = setting(16, "The most moves of a position that a search tries.", ge=2)
        opening_moves: int = setting(
            8, "A game of training starts with up to this many random moves.", ge=0
        )
        trace_lambda: float = setting(
            0.8, "1 learns values from the outcome alone, and 0 from the next search.", ge=0, le=1
        )
        channels: list[int] = setting(
            [32, 32, 32], "Of the convolutions that read a board, before `model.hidden`.", ge=1
        )
        gamma: float = setting(1.0, "Games are not discounted, so it must be 1.", ge=1, le=1)
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        updates_per_step: float | None = setting(
            1 / 32, "Optimiser steps per move.", gt=0, le=10_000
        )
        rollout: int = setting(32, "Moves of one env in a fragment.", ge=1)
        train_every: int = setting(4096, "Moves per round of updates and new weights.", ge=1)
        max_lag: int | None = setting(
            2, "Rounds that actors may be ahead. 0 takes turns; null keeps all busy.", ge=0
        )

        def __post_init__(self) -> None:
            if self.normalize_reward:
                raise ConfigError(
                    "alphazero compares its values with the game's own returns, so it needs "
                    "algo.normalize_reward=false."
                )

    Model = PolicyValueNetwork
    defaults: ClassVar[dict[str, Any]] = {
        "loop": {"_target_": "asyncrl.AlphaZeroLoop"},
        "model": {"hidden": [256, 256], "activation": "relu"},
        "actors": {"processes": 2, "loops": 64},
        "replay": {"capacity": 100_000},
    }

    @staticmethod
    def check_game(game: "pyspiel.Game") -> None:
        """Having this method marks an algorithm as one that plays every seat of a game."""
        if traits := sorted(OpenSpielEnv.traits_of(game)):
            raise ConfigError(
                f"alphazero cannot search {game.get_type().short_name}, which has "
                f"{' and '.join(traits)}. Choose a game like connect_four, othello or hex."
            )

    def target_of(self, model: M) -> None:
        """Targets come from the search, so there is no target network."""

    def loss(self, model: M, batch: Batch) -> Tensor:
        policy, value = model(batch.obs)
        cross_entropy = -(batch.extras["policy"] * policy.log_probs).sum(1)
        value_loss = self.regress(batch, value, batch.extras["value"])
        self.log("policy_loss", cross_entropy)
        self.log("value_loss", value_loss)
        self.log("entropy", policy.entropy())
        return (cross_entropy * batch.get("weight", 1.0)).mean() + value_loss

"""A game of OpenSpiel as a Gymnasium env, in which the agent plays every seat or faces a bot."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require

if TYPE_CHECKING:
    import pyspiel

Observation = dict[str, Any]

_UCT_C, _BOT_MEGABYTES = 2.0, 1000
"""The settings that OpenSpiel's own examples give its MCTS bot."""


def load_game(name: str, parameters: Mapping[str, object]) -> "pyspiel.Game":
    """The name and the keys are checked here, since OpenSpiel prints a page for a wrong one."""
    spiel = require("pyspiel", "env.backend=openspiel")
    kinds = {kind.short_name: kind for kind in spiel.registered_games()}
    if name not in kinds:
        hint = " Give its parameters as +env.kwargs.NAME=VALUE." if "(" in name else ""
        raise ConfigError(
            f"OpenSpiel has no game {name}. {suggest(name.partition('(')[0], kinds)}{hint}"
        )
    defaults, given = kinds[name].parameter_specification, dict(parameters)
    for key, value in parameters.items():
        if key not in defaults:
            raise ConfigError(f"{name} has no parameter env.kwargs.{key}. {suggest(key, defaults)}")
        default = defaults[key]
        if type(default) is float and type(value) is int:
            given[key] = float(value)
        elif default is not None and type(value) is not type(default):
            raise ConfigError(
                f"env.kwargs.{key} is {value!r}, but {name} needs a value of type "
                f"{type(default).__name__}, such as {default!r}."
            )
    try:
        return spiel.load_game(name, given)
    except spiel.SpielError as error:
        raise ConfigError(f"OpenSpiel cannot load {name} with env.kwargs: {error}") from None


def simulations_of(opponent: str) -> int:
    """How many simulations the bot `mcts:N` runs for a move. The bot `random` runs none."""
    if opponent == "random":
        return 0
    # With one simulation, the bot has not yet looked at any move.
    if not (found := re.fullmatch(r"mcts:([0-9]{1,9})", opponent)) or int(found[1]) < 2:
        raise ConfigError(
            f"eval.opponent={opponent} must be random, or mcts:N with 2 or more simulations a "
            "move, as in mcts:200."
        )
    return int(found[1])


class OpenSpielEnv(gymnasium.Env[Observation, int | np.integer]):
    """One game for one or two players who take turns. The env plays the chance nodes.

    An observation has the game's tensor as `observation`, the `player` whose turn it is, and that
    player's `action_mask`. A reward is always that of the player in `seat`.

    With no `opponent`, each step is a move of whichever player has the turn. With `random` or
    `mcts:N`, that bot of OpenSpiel makes the other player's moves within `reset` and `step`.
    """

    state: "pyspiel.State"
    """The position in play. A search may copy it, but must not change it."""

    def __init__(self, game: "pyspiel.Game", opponent: str | None = None) -> None:
        name = game.get_type().short_name
        unplayable = {"simultaneous moves", "more than two players", "no observation tensor"}
        if found := sorted(self.traits_of(game) & unplayable):
            raise ConfigError(
                f"env.backend=openspiel cannot play {name}, which has {' and '.join(found)}."
            )
        if opponent and game.num_players() == 1:
            raise ConfigError(f"{name} has one player, so it takes no eval.opponent. Remove that.")
        self.game, self.opponent = game, opponent
        self.seat = 0
        """The player whose rewards the env gives. Set it before `reset`."""
        self._simulations = 0 if opponent is None else simulations_of(opponent)
        if self._simulations and "hidden information" in self.traits_of(game):
            raise ConfigError(
                f"eval.opponent={opponent} would see the hidden information of {name}. Use random."
            )
        self._shape, self._actions = game.observation_tensor_shape(), game.num_distinct_actions()
        self.action_space = Discrete(self._actions)
        self.observation_space = Dict(
            observation=Box(-np.inf, np.inf, tuple(self._shape), np.float32),
            player=Discrete(game.num_players()),
            action_mask=MultiBinary(self._actions),
        )

    @staticmethod
    def traits_of(game: "pyspiel.Game") -> set[str]:
        """What sets a game apart from those like chess, in words that can follow "It has"."""
        kind, players = game.get_type(), game.num_players()
        traits = {
            "simultaneous moves": kind.dynamics.name != "SEQUENTIAL",
            "more than two players": players > 2,
            "no observation tensor": not kind.provides_observation_tensor,
            "hidden information": kind.information.name == "IMPERFECT_INFORMATION",
            "chance nodes": kind.chance_mode.name != "DETERMINISTIC",
            "returns that are not zero-sum": players > 1 and kind.utility.name != "ZERO_SUM",
        }
        return {words for words, holds in traits.items() if holds}

    def observe(self, state: "pyspiel.State") -> Observation:
        """What the player whose turn it is sees of any position of the game."""
        player = self.seat if state.is_terminal() else state.current_player()
        tensor = np.array(state.observation_tensor(player), np.float32).reshape(self._shape)
        mask = np.zeros(self._actions, np.int8)
        mask[state.legal_actions()] = 1
        return {"observation": tensor, "player": player, "action_mask": mask}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        if options:
            raise ValueError(f"A game of OpenSpiel takes no options, but reset got {options}.")
        super().reset(seed=seed)
        self.state, self._earned = self.game.new_initial_state(), 0.0
        self._bot = self._make_bot() if self.opponent else None
        self._play_others()
        return self.observe(self.state), {}

    def step(
        self, action: int | np.integer
    ) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        state = self.state
        # A bot may have ended the game within `reset`. This step then only reports the result.
        if not state.is_terminal():
            if action not in (legal := state.legal_actions()):
                raise ValueError(f"Action {action} is illegal here. The legal ones are {legal}.")
            state.apply_action(action)
            self._play_others()
        before, self._earned = self._earned, state.player_return(self.seat)
        return self.observe(state), self._earned - before, state.is_terminal(), False, {}

    def _make_bot(self) -> "pyspiel.Bot":
        """A new bot for each game, so that the game depends on the env's seed alone."""
        spiel = require("pyspiel", "eval.opponent")
        seed, rollout_seed = self.np_random.integers(2**31, size=2)
        if not self._simulations:
            return spiel.make_uniform_random_bot(1 - self.seat, seed)
        rollouts = spiel.RandomRolloutEvaluator(n_rollouts=1, seed=rollout_seed)
        search = _UCT_C, self._simulations, _BOT_MEGABYTES
        return spiel.MCTSBot(self.game, rollouts, *search, solve=True, seed=seed, verbose=False)

    def _play_others(self) -> None:
        """Play chance and the bot until the agent has the turn or the game is over."""
        state = self.state
        while not state.is_terminal():
            if state.is_chance_node():
                outcomes, chances = zip(*state.chance_outcomes(), strict=True)
                state.apply_action(self.np_random.choice(outcomes, p=chances))
            elif self._bot and state.current_player() != self.seat:
                state.apply_action(self._bot.step(state))
            else:
                return

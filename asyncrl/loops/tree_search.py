"""Tree search with Gumbel's selection at the root (Danihelka et al. 2022), and PUCT below it.

Every value in a tree is the first player's return over the whole game. The second player wants it
low, so a value gets its sign only where a move is chosen, and a player may move twice in a row.
Where the tree holds enough endings to prove a position's value, that replaces the estimate
(Winands et al. 2008).
"""

import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from asyncrl.envs.openspiel import Observation, OpenSpielEnv

if TYPE_CHECKING:
    import pyspiel

Predict = Callable[[Observation], Awaitable[tuple[np.ndarray, float]]]
"""Gives the chance of each action, and the return still to come for the player who has the turn."""

_PUCT = 1.25
"""The weight of the prior below the root, for returns that lie between -1 and 1."""
_VISIT_OFFSET, _VALUE_WEIGHT = 50, 0.1
"""The paper's c_visit and c_scale, which weigh the values against the prior at the root."""


class SearchResult(NamedTuple):
    action: int
    policy: np.ndarray
    """The network's policy as the search has improved it: a chance for each of the actions."""
    value: float
    """The return still to come under that policy, for the player who has the turn."""


class _Node:
    """A position, with the visits and the summed values of the simulations that reached it."""

    def __init__(self, state: "pyspiel.State") -> None:
        self.state = state
        self.actions: list[int] = state.legal_actions()
        self.sign = -1 if state.current_player() == 1 else 1
        self.priors: list[float] = []
        self.children: list[_Node | None] = [None] * len(self.actions)
        self.value: float = state.player_return(0)
        """The return so far, to which the network adds its estimate of the rest."""
        self.proven = not self.actions
        """Whether `value` is the exact outcome of best play from here."""
        self.visits, self.total = 0, 0.0

    def look_for_a_win(self, best: float) -> None:
        """Prove this position if one move ends the game with the `best` return for its player."""
        for action in self.actions:
            after = self.state.child(action)
            if after.is_terminal() and self.sign * after.player_return(0) >= best:
                self.value, self.proven = after.player_return(0), True
                return

    def prove_by_children(self, best: float) -> None:
        """Prove this position if one move is a proven win, or if every move is proven."""
        outcomes = [self.sign * x.value for x in self.children if x and x.proven]
        if outcomes and (max(outcomes) >= best or len(outcomes) == len(self.actions)):
            self.value, self.proven = self.sign * max(outcomes), True
            self.total = self.value * self.visits

    def choose(self, exploration: float) -> int:
        """The place of the best move by PUCT. An untried move has this node's mean value."""
        sign, weight = self.sign, exploration * math.sqrt(self.visits)
        untried = sign * self.total / self.visits
        scores = [
            sign * child.total / child.visits + weight * prior / (1 + child.visits)
            if child
            else untried + weight * prior
            for child, prior in zip(self.children, self.priors, strict=True)
        ]
        return scores.index(max(scores))


async def gumbel_search(
    env: OpenSpielEnv,
    predict: Predict,
    simulations: int,
    candidates: int = 16,
    noise: np.random.Generator | None = None,
) -> SearchResult:
    """Choose a move in `env.state`, which is left as it is.

    The search takes the `candidates` moves that the prior likes best, and shares the simulations
    among them in rounds. After each round it keeps the better half. With `noise`, the candidates
    are a sample of the prior, and the chosen move is roughly a sample of the improved policy.
    """
    if env.state.is_terminal():
        raise ValueError("The game is over, so there is no move to search for.")
    best = env.game.max_utility()
    exploration = _PUCT * (best - env.game.min_utility()) / 2

    async def evaluate(node: _Node) -> None:
        chances, to_come = await predict(env.observe(node.state))
        node.priors = chances[node.actions].tolist()
        node.value += node.sign * float(to_come)

    async def simulate(place: int) -> None:
        """Go down from that move of the root to a new or proven position, and back it up."""
        path = [node := root]
        while (child := node.children[place]) and not child.proven:
            path.append(node := child)
            place = node.choose(exploration)
        if not child:
            child = node.children[place] = _Node(node.state.child(node.actions[place]))
            child.look_for_a_win(best)
            if not child.proven:
                await evaluate(child)
        value, below = child.value, None
        for node in (child, *reversed(path)):
            if below and below.proven and node is not root:
                node.prove_by_children(best)
                value = node.value if node.proven else value
            node.visits += 1
            node.total += value
            below = node

    await evaluate(root := _Node(env.state))
    logits = np.log(np.maximum(root.priors, 1e-30))
    perturbed = logits + noise.gumbel(size=len(logits)) if noise else logits
    places = np.argsort(-perturbed, kind="stable")[: min(candidates, max(simulations, 1))]
    for rounds_left in range(max(math.ceil(math.log2(len(places))), 1), 0, -1):
        left = simulations - root.visits
        each = max(left // (rounds_left * len(places)), 1) if rounds_left > 1 else left
        for place in (places.tolist() * each)[:left]:
            await simulate(place)
        values, bonuses = _completed_values(root)
        ranking = np.argsort(-(perturbed + bonuses)[places], kind="stable")
        places = places[ranking[: math.ceil(len(places) / 2)]]
    improved = np.exp(logits + bonuses - (logits + bonuses).max())
    improved /= improved.sum()
    policy = np.zeros(env.game.num_distinct_actions(), np.float32)
    policy[root.actions] = improved
    to_come = improved @ values - root.sign * env.state.player_return(0)
    return SearchResult(root.actions[places[0]], policy, float(to_come))


def _completed_values(root: _Node) -> tuple[np.ndarray, np.ndarray]:
    """Each move's value for the player who has the turn, and what that adds to the move's logit.

    An untried move gets a mix of the network's value and of the tried moves' values.
    """
    visits = np.array([child.visits if child else 0 for child in root.children])
    means = np.array([child.total / child.visits if child else 0 for child in root.children])
    weights = np.maximum(root.priors, 1e-30) * (visits > 0)
    tried = weights @ means / weights.sum() if root.visits else 0
    mixed = (root.value + root.visits * tried) / (1 + root.visits)
    values = root.sign * np.where(visits > 0, means, mixed)
    scaled = (values - values.min()) / max(values.max() - values.min(), 1e-6)
    return values, (_VISIT_OFFSET + visits.max()) * _VALUE_WEIGHT * scaled

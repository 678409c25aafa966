import asyncio
import functools
import math

import numpy as np
import pytest

from asyncrl import OpenSpielEnv, gumbel_search
from asyncrl.envs.openspiel import load_game


def position(name, moves=(), **parameters):
    env = OpenSpielEnv(load_game(name, parameters))
    env.reset(seed=0)
    for move in moves:
        env.step(move)
    return env


def random_position(name, length, seed):
    env, random = position(name), np.random.default_rng(seed)
    for _ in range(length):
        state = env.state
        if going_on := [x for x in state.legal_actions() if not state.child(x).is_terminal()]:
            env.step(random.choice(going_on))
    return env


def arbitrary(obs):
    """A fixed opinion of each position, which has nothing to do with the game."""
    random = np.random.default_rng([obs["player"], *obs["observation"].astype(int).ravel()])
    chances = random.uniform(0.1, 1, len(obs["action_mask"])) * obs["action_mask"]
    return chances / chances.sum(), random.uniform(-1, 1)


def ignorant(obs):
    return obs["action_mask"] / obs["action_mask"].sum(), 0.0


def search(env, opinion, *arguments, **options):
    async def predict(obs):
        return opinion(obs)

    return asyncio.run(gumbel_search(env, predict, *arguments, **options))


def naive_search(env, simulations, candidates, gumbels):
    """The paper's search by recursion, with each value for the player who makes the move."""
    backed_up = {}

    def proof(state, player):
        """What the positions visited so far prove about that player's outcome, or None."""
        if state.is_terminal():
            return state.returns()[player]
        if (seen := backed_up.get(tuple(state.history()))) is None:
            return None
        mover, after = state.current_player(), {x: state.child(x) for x in state.legal_actions()}
        outcomes = [proof(after[x], mover) if seen[x] else None for x in after]
        if 1 in outcomes or any(x.returns()[mover] == 1 for x in after.values()):
            outcomes = [1]
        return None if None in outcomes else max(outcomes) * (1 if mover == player else -1)

    def mean(state, action, values):
        proven = proof(state.child(action), state.current_player())
        return np.mean(values) if proven is None else proven

    def worth(state, player):
        """One simulation from a position, and its value for that player."""
        if (proven := proof(state, player)) is not None:
            return proven
        (chances, value), mover = arbitrary(env.observe(state)), state.current_player()
        if (seen := backed_up.get(key := tuple(state.history()))) is None:
            backed_up[key] = {"all": [value]} | {action: [] for action in state.legal_actions()}
        else:

            def score(action):
                bonus = 1.25 * chances[action] * math.sqrt(len(seen["all"]))
                q = mean(state, action, seen[action]) if seen[action] else np.mean(seen["all"])
                return q + bonus / (1 + len(seen[action]))

            action = max(state.legal_actions(), key=score)
            seen[action].append(value := worth(state.child(action), mover))
            seen["all"].append(value)
        if (proven := proof(state, player)) is not None:
            return proven
        return value if mover == player else -value

    def improved_logits():
        tried = {x: mean(root, x, results[x]) for x in legal if results[x]}
        average = np.average([*tried.values()], weights=chances[[*tried]])
        mixed = (value + spent * average) / (1 + spent)
        q = np.array([tried.get(x, mixed) for x in legal])
        weight = 0.1 * (50 + max(map(len, results.values())))
        return np.log(chances[legal]) + weight * (q - q.min()) / max(np.ptp(q), 1e-6), q

    root, spent = env.state, 0
    legal, (chances, value) = root.legal_actions(), arbitrary(env.observe(root))
    results, gumbel = {x: [] for x in legal}, dict(zip(legal, gumbels, strict=True))
    alive = sorted(legal, key=lambda x: -gumbel[x] - math.log(chances[x]))[:candidates]
    while spent < simulations:
        rounds = max(math.ceil(math.log2(len(alive))), 1)
        share = max((simulations - spent) // (rounds * len(alive)), 1) * len(alive)
        for turn in range(simulations - spent if rounds == 1 else share):
            action, spent = alive[turn % len(alive)], spent + 1
            results[action].append(worth(root.child(action), root.current_player()))
        logits, q = improved_logits()
        alive.sort(key=lambda x: -gumbel[x] - logits[legal.index(x)])
        alive = alive[: math.ceil(len(alive) / 2)]
    policy = np.exp(logits) / np.exp(logits).sum()
    return alive[0], policy, policy @ q


@pytest.mark.parametrize("name", ["tic_tac_toe", "connect_four", "mancala", "dots_and_boxes"])
@pytest.mark.parametrize(("simulations", "candidates"), [(12, 4), (33, 5), (100, 16)])
def test_the_search_agrees_with_a_naive_one(name, simulations, candidates):
    for length in range(7):
        env = random_position(name, length, seed=length)
        legal = env.state.legal_actions()
        gumbels = np.random.default_rng(1).gumbel(size=len(legal))
        action, policy, value = naive_search(env, simulations, candidates, gumbels)
        found = search(env, arbitrary, simulations, candidates, np.random.default_rng(1))
        assert found.action == action and found.value == pytest.approx(value)
        assert found.policy[legal] == pytest.approx(policy, abs=1e-6)
        assert found.policy.sum() == pytest.approx(1)


@pytest.mark.parametrize(("name", "length"), [("tic_tac_toe", 4), ("dots_and_boxes", 7)])
def test_a_long_search_finds_a_best_move_also_where_a_player_moves_twice(name, length):
    def minimax(state):
        if state.is_terminal():
            return state.returns()[0]
        best = min if state.current_player() else max
        return best(minimax(state.child(x)) for x in state.legal_actions())

    for seed in range(12):
        env = random_position(name, length + seed % 2, seed)
        action = search(env, ignorant, 1500).action
        assert minimax(env.state.child(action)) == minimax(env.state)


def test_a_game_of_one_player_counts_the_rewards_on_the_way():
    def steps_to_go(obs):
        row, column = np.argwhere(obs["observation"])[0]
        return ignorant(obs)[0], -float(3 - row + 7 - column + 2 * (row == 3))

    env, done = position("cliff_walking"), False
    while not done:
        done = env.step((found := search(env, steps_to_go, 8)).action)[2]
    assert env.state.returns() == [env.game.max_utility()]
    assert found.value == pytest.approx(-1, abs=0.2)


@pytest.mark.parametrize("simulations", [0, 1, 2, 7, 32, 50])
def test_each_simulation_asks_about_one_position_and_the_game_stays_as_it_was(simulations):
    env, asked = position("breakthrough"), []
    search(env, lambda obs: asked.append(obs) or arbitrary(obs), simulations)
    assert len(asked) == 1 + simulations and not env.state.history()


def test_with_no_simulations_the_move_is_the_networks_or_a_sample_of_it():
    env, noise = position("connect_four"), np.random.default_rng(0)
    chances = arbitrary(env.observe(env.state))[0]
    assert search(env, arbitrary, 0).action == chances.argmax()
    draw = functools.partial(search, env, lambda _: (chances, 0.0), 0, noise=noise)
    counts = np.bincount([draw().action for _ in range(1000)])
    assert counts / 1000 == pytest.approx(chances, abs=0.04)


def test_one_simulation_of_each_move_finds_the_only_one_that_stops_a_win():
    found = search(position("connect_four", [5, 0, 5, 0, 5]), ignorant, 7)
    assert found.action == 5 and found.policy[5] > 0.9


def test_a_game_that_is_over_is_refused():
    with pytest.raises(ValueError, match="game is over"):
        search(position("tic_tac_toe", [0, 3, 1, 4, 2]), ignorant, 8)

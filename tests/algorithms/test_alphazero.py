import asyncio
import copy
import itertools

import numpy as np
import pytest

import asyncrl
from asyncrl.config.overrides import merge

SMALL = {
    "launcher": "inline",
    "env": {"backend": "openspiel", "id": "tic_tac_toe"},
    "algo": {"simulations": 4, "eval_simulations": 4, "rollout": 8, "train_every": 32}
    | {"learning_starts": 32, "batch_size": 32},
    "model": {"hidden": [16]},
    "actors": {"processes": 1, "loops": 4},
    "stop": {"steps": 128},
}


@pytest.fixture
def zero(tmp_path):
    numbers = itertools.count()

    def run(algorithm="alphazero", /, base=SMALL, **settings):
        folder = {"run": {"dir": tmp_path / f"run-{next(numbers)}"}}
        return asyncrl.train(algorithm, quiet=True, **merge(merge(base, folder), settings))

    return run


class Recording(asyncrl.AlphaZeroLoop):
    """Keeps each game's moves, the rest of its return, and the value targets that were stored."""

    games = []  # noqa: RUF012

    async def store_game(self, moves):
        agent, self.agent, self.targets = self.agent, self, []
        self.query, self.deterministic, self.real = agent.query, agent.deterministic, agent
        await super().store_game(moves)
        self.agent = agent
        self.games.append((moves, self.env.state.returns(), self.targets))

    async def store(self, step, action, next_step, extras):
        self.targets.append(float(extras["value"]))
        await self.real.store(step, action, next_step, extras=extras)


def games_of(zero, **settings):
    Recording.games.clear()
    zero(loop={"_target_": Recording}, **settings)
    return [game for game in Recording.games if game[0]]


def test_a_moves_target_is_the_outcome_for_its_player_also_after_two_moves_in_a_row(zero):
    games = games_of(zero, env={"id": "dots_and_boxes"}, algo={"trace_lambda": 1})
    twice = decided = 0
    for moves, returns, targets in games:
        players = [move.before.obs["player"] for move in moves]
        assert targets == pytest.approx([returns[player] for player in players])
        twice += any(a == b for a, b in itertools.pairwise(players))
        decided += any(returns)
    assert twice and decided


def test_with_no_trace_a_moves_target_is_the_next_searchs_value(zero):
    for moves, _, targets in games_of(zero, env={"id": "dots_and_boxes"}, algo={"trace_lambda": 0}):
        for move, following, target in zip(moves, moves[1:], targets, strict=False):
            same = move.before.obs["player"] == following.before.obs["player"]
            assert target == pytest.approx(following.found.value * (1 if same else -1), abs=1e-6)


def test_a_game_that_is_cut_short_is_not_taken_for_a_draw(zero):
    games = games_of(zero, env={"max_steps": 3}, algo={"trace_lambda": 1, "opening_moves": 0})
    assert games and all(x[0] == -x[1] == x[2] != 0 for _, _, x in games)


def test_the_targets_of_one_player_are_the_rewards_still_to_come(zero):
    env = {"id": "cliff_walking", "kwargs": {"horizon": 12}}
    games = games_of(zero, env=env, algo={"trace_lambda": 1, "opening_moves": 2})
    for moves, _, targets in games:
        assert targets == pytest.approx(np.cumsum([x.after.reward for x in moves][::-1])[::-1])
    assert games


class Seated(asyncrl.AlphaZeroLoop):
    async def run_episode(self):
        await super().run_episode()
        if not self.training:
            self.log("seat", self.env.seat)
            self.log("own_return", self.env.state.returns()[self.env.seat])


def test_against_an_opponent_the_score_is_ours_and_seats_are_taken_in_turn(zero):
    settings = {"every": 128, "episodes": 6, "opponent": "mcts:100"}
    run = zero(loop={"_target_": Seated}, env={"id": "connect_four"}, eval=settings)
    row = next(row for row in run.metrics if "eval/return_mean" in row)
    assert row["eval/seat"] == 0.5 and row["eval/return_mean"] == row["eval/own_return"] == -1


def test_an_evaluation_takes_an_opponent_and_repeats(zero):
    run = zero()
    first, again = (asyncrl.evaluate(run, 20, eval={"opponent": "random"}) for _ in range(2))
    assert first["returns"] == again["returns"] and len(set(first["returns"])) > 1
    # Only the first player can make five moves.
    assert max(first["lengths"][::2]) == 5 and max(first["lengths"][1::2]) == 4


def test_an_evaluation_has_noise_only_if_it_is_asked_to(zero):
    run = zero()
    games = (asyncrl.evaluate(run, 12, eval={"deterministic": x}) for x in (True, False))
    assert [len(set(x["lengths"])) > 1 for x in games] == [False, True]


def test_a_loaded_policy_makes_legal_moves(zero):
    run = zero()
    policy, env = asyncrl.load(run), asyncrl.make_env(run)
    for deterministic in (True, *[False] * 10):
        (obs, _), done = env.reset(), False
        while not done:
            action = policy.act(obs, deterministic)
            assert action in env.state.legal_actions()
            obs, _, done, _, _ = env.step(action)


def test_a_run_resumes(zero):
    run = zero()
    updates = run.summary["updates"]
    summary = asyncrl.resume(run.dir, quiet=True, stop={"steps": 256}).summary
    assert summary["env_steps"] == 256 and summary["updates"] > updates > 0


@pytest.mark.slow
def test_a_run_repeats_on_another_layout(zero):
    apart = {"launcher": "local", "actors": {"processes": 2, "loops": 2}}
    digests = [zero(**x).summary["weights_digest"] for x in ({}, apart, {"seed": 1})]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": {"id": "phantom_ttt"}}, "cannot search phantom_ttt, which has hidden information"),
        ({"env": {"id": "backgammon"}}, "has chance nodes"),
        ({"env": {"id": "kuhn_poker"}}, "has chance nodes and hidden information"),
        ({"env": {"id": "oshi_zumo"}}, "has simultaneous moves"),
        ({"env": {"id": "chinese_checkers", "kwargs": {"players": 3}}}, "more than two players"),
        ({"env": {"id": "sheriff"}}, "returns that are not zero-sum"),
        ({"env": {"id": "morpion_solitaire"}}, "has no observation tensor"),
        ({"env": {"id": "CartPole-v1", "backend": "gymnasium"}}, "CartPole-v1 is not one"),
        ({"env": {"frame_stack": 2}}, "which env.frame_stack does not change"),
        ({"env": {"reward_scale": 2}}, "which env.reward_scale does not change"),
        ({"eval": {"env": {"id": "pig"}}}, "With eval.env: .* chance nodes"),
        ({"eval": {"video": True, "every": 64}}, "draws no pictures"),
        ({"algo": {"gamma": 0.9}}, "algo.gamma"),
        ({"algo": {"normalize_reward": True}}, "algo.normalize_reward=false"),
        ({"model": {"recurrent": True}}, "model.recurrent=false"),
        *[
            ({"eval": {"opponent": x}}, "must be random, or mcts:N")
            for x in ("mcts", "mcts:1", "mcts:-5", "mcts:2.5", "perfect", "")
        ],
    ],
)
def test_what_it_cannot_do_is_refused_before_any_work(zero, tmp_path, settings, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        zero(**settings)
    assert not list(tmp_path.glob("run-*"))


def lost_lines(env, seat, choose):
    """Each game that `choose` loses in that seat, of all that an opponent could play."""
    state = env.state
    if state.is_terminal():
        return [state.history()] if state.returns()[seat] < 0 else []
    lost = []
    for action in [choose(env)] if state.current_player() == seat else state.legal_actions():
        (branch := copy.copy(env)).state = state.child(action)
        lost += lost_lines(branch, seat, choose)
    return lost


@pytest.mark.long
def test_it_loses_no_game_of_tic_tac_toe_against_any_line_of_play(zero):
    run = zero(base={"env": SMALL["env"]}, stop={"steps": 200_000})
    policy, env = asyncrl.load(run), asyncrl.make_env(run)

    async def predict(obs):
        return policy.distribution(obs).probs, policy.value(obs)

    def with_search(env):
        return asyncio.run(asyncrl.gumbel_search(env, predict, simulations=32)).action

    env.reset()
    for seat in (0, 1):
        assert lost_lines(env, seat, with_search) == []
        assert lost_lines(env, seat, lambda env: policy.act(env.observe(env.state))) == []
        assert lost_lines(env, seat, lambda env: env.state.legal_actions()[0])


@pytest.mark.long
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("game", "seconds"), [("connect_four", 1200), ("othello", 600)])
def test_the_defaults_beat_a_searching_bot_in_three_games_of_four(zero, game, seconds):
    run = zero(base={"env": {"backend": "openspiel", "id": game}}, stop={"seconds": seconds})
    assert asyncrl.evaluate(run, 60, eval={"opponent": "mcts:200"})["returns"].count(1) >= 45

import copy
import pickle

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import asyncrl
from asyncrl.envs.openspiel import load_game


def make(name, opponent=None, **parameters):
    return asyncrl.OpenSpielEnv(load_game(name, parameters), opponent)


def play(env, seed, seat=0):
    """A game of random moves by the agent: its observations, and its return."""
    env.seat, random = seat, np.random.default_rng(0)
    seen, score, done = [env.reset(seed=seed)[0]], 0.0, False
    while not done:
        legal = np.flatnonzero(seen[-1]["action_mask"])
        obs, reward, done, _, _ = env.step(random.choice(legal if len(legal) else [0]))
        seen.append(obs)
        score += reward
    return seen, score


@pytest.mark.parametrize("name", ["tic_tac_toe", "mancala", "catch", "pig", "kuhn_poker"])
def test_observations_fit_the_space_and_rewards_add_up_to_the_first_players_return(name):
    seen, score = play(env := make(name), seed=1)
    assert all(obs in env.observation_space for obs in seen)
    assert score == env.state.returns()[0]
    assert data_equivalence(play(make(name), seed=1)[0], seen)


def test_the_seed_decides_the_chance_nodes():
    assert len({make("catch").reset(seed=x)[0]["observation"].tobytes() for x in range(30)}) == 5


@pytest.mark.parametrize("opponent", ["random", "mcts:2", "mcts:20"])
@pytest.mark.parametrize("seat", [0, 1])
def test_a_bot_takes_the_other_seat_and_repeats_with_the_seed(opponent, seat):
    env, games = make("dots_and_boxes", opponent), []
    for seed in (0, 1, 0):
        seen, score = play(env, seed, seat)
        assert {obs["player"] for obs in seen} == {seat} and score == env.state.returns()[seat]
        games.append(env.state.history())
    assert games[0] == games[2] != games[1]


@pytest.mark.parametrize("seat", [0, 1])
def test_a_searching_bot_beats_random_moves(seat):
    assert [play(make("connect_four", "mcts:200"), x, seat)[1] for x in range(3)] == [-1] * 3


def test_a_game_that_the_bot_wins_before_our_first_move_counts_as_lost():
    env = make("nim", "mcts:50", pile_sizes="3", is_misere=False)
    assert play(env, seed=0, seat=1)[1] == -1


def test_an_illegal_move_is_refused_and_changes_nothing():
    (env := make("tic_tac_toe")).reset()
    env.step(4)
    with pytest.raises(ValueError, match="Action 4 is illegal"):
        env.step(4)
    assert env.state.history() == [4]


def test_a_copy_of_an_env_plays_on_by_itself():
    (env := make("connect_four", rows=4)).reset()
    env.step(1)
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        assert other.step(2)[0]["observation"].shape == (3, 4, 7)
    assert env.state.history() == [1]


def test_a_whole_number_serves_as_a_float_parameter():
    assert load_game("go", {"komi": 5, "board_size": 5}).get_parameters()["komi"] == 5.0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "conect_four"}, "no game conect_four. Did you mean connect_four?"),
        ({"id": "connect_four(rows=5)"}, "parameters as .env.kwargs.NAME"),
        ({"id": "catch", "kwargs": {"row": 5}}, "no parameter env.kwargs.row. Did you mean rows?"),
        ({"id": "catch", "kwargs": {"rows": "a"}}, "rows is 'a', but catch needs .* int"),
        ({"id": "misere"}, "cannot load misere"),
        ({"id": "morpion_solitaire"}, "has no observation tensor"),
        ({"id": "catch", "action_mask": False}, "only legal moves"),
        ({"factory": dict}, "Remove env.factory"),
    ],
)
def test_a_wrong_game_or_parameter_is_refused(train, env, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env={"backend": "openspiel", "id": None} | env)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "pqn", "impala"])
def test_an_algorithm_for_one_player_is_refused_a_game_of_two(algo, tmp_path):
    env = {"backend": "openspiel", "id": "tic_tac_toe"}
    with pytest.raises(asyncrl.ConfigError, match=f"{algo} would take the moves of every player"):
        asyncrl.train(algo, env=env, run={"dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_ppo_learns_a_game_of_one_player(train):
    run = train(
        env={"backend": "openspiel", "id": "catch", "kwargs": {"rows": 4, "columns": 3}},
        algo={"lr": 3e-3, "batch_size": 128, "epochs": 6},
        stop={"steps": 4000},
    )
    assert asyncrl.evaluate(run, 20)["return_mean"] == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [({"id": "CartPole-v1"}, "CartPole-v1 is not one"), ({"id": "catch"}, "has one player")],
)
def test_an_opponent_is_refused_where_there_is_no_seat_for_it(train, env, message):
    backend = "openspiel" if env["id"] == "catch" else "gymnasium"
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(env=env | {"backend": backend}, eval={"opponent": "random"})


def test_a_searching_bot_is_refused_hidden_information():
    with pytest.raises(asyncrl.ConfigError, match="would see the hidden information"):
        make("kuhn_poker", "mcts:10")

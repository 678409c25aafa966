import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import asyncrl
from asyncrl.envs import contract

CHATS = [[{"role": "user", "content": [{"type": "text", "text": x}]}] for x in "abc"]
ROWS = [{"prompt": chat, "worth": worth} for worth, chat in enumerate(CHATS)]


def played(prompts, reward):
    env = asyncrl.prompt_env(prompts, reward)
    return [(env.reset(seed=seed)[0], env.step("")[1]) for seed in range(12)]


@pytest.fixture
def parquet(tmp_path):
    pandas.DataFrame(ROWS, index=[7, 0, 7]).to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize(
    "read",
    [
        pandas.read_parquet,
        pyarrow.parquet.read_table,
        lambda path: pandas.read_parquet(path).to_dict("records"),
        lambda path: pandas.read_parquet(path).to_records(),
        lambda path: [row for _, row in pandas.read_parquet(path).iterrows()],
    ],
    ids=["DataFrame", "Table", "dicts", "named fields", "rows"],
)
def test_a_table_plays_as_the_list_of_its_rows(parquet, read):
    def reward(item, reply):
        return item["worth"]

    assert played(read(parquet), reward) == played(ROWS, reward)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: pandas.read_parquet(path)["prompt"],
        lambda path: pandas.read_parquet(path)["prompt"].to_numpy(),
        lambda path: pyarrow.parquet.read_table(path)["prompt"],
        lambda path: np.array(CHATS),
    ],
    ids=["Series", "arrays", "ChunkedArray", "matrix"],
)
def test_a_column_plays_as_the_list_of_its_values(parquet, read):
    def reward(item, reply):
        return ord(item[0]["content"][0]["text"])

    assert played(read(parquet), reward) == played(CHATS, reward)


def test_a_series_is_read_by_position_whatever_its_index():
    def reward(item, reply):
        return ord(item)

    assert played(pandas.Series(["a", "b"], index=[1, 0]), reward) == played(["a", "b"], reward)


def test_any_env_may_give_messages_as_arrays(parquet):
    assert contract.read_text(pandas.read_parquet(parquet)["prompt"].iloc[0], "obs") == CHATS[0]


@pytest.mark.parametrize("table", [pandas.DataFrame, pyarrow.Table.from_pylist, list])
def test_a_table_with_no_prompt_column_is_refused_with_its_columns(table):
    with pytest.raises(asyncrl.ConfigError, match=r"keys \['question'\].* under 'prompt'"):
        asyncrl.prompt_env(table([{"question": "a"}]), max)


def test_a_missing_prompt_is_refused_with_its_row():
    with pytest.raises(contract.Breach, match="The prompt of item 1 is"):
        played(pandas.DataFrame({"prompt": ["a", None]}), max)


def test_prompts_with_no_order_are_refused():
    with pytest.raises(asyncrl.ConfigError, match="a list or a table"):
        asyncrl.prompt_env({"a", "b"}, max)

import pytest

from asyncrl import ConfigError
from asyncrl.experiments import reference

PLAIN = "task,low,high\nPong-v5,-20.7,14.6\nMaze,0,1e3\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").replace("-20", "\N{MINUS SIGN}20"),
        '\nHigh, Task ,source,Low\n14.6, "Pong-v5",a paper,-20.7\n,,,\n1000,Maze,,0',
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "scores.csv").write_bytes(text.encode())
    assert reference.read(path) == {"Pong-v5": (-20.7, 14.6), "Maze": (0, 1000)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "must start with the line task,low,high"),
        (b"game,random,human\nPong,0,1", "It has 'game,random,human'"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        (b"task;low;high\nPong;-20,7;14", "line 2: '-20,7' is not a number"),
        (b"task;low;high\nAlien;227;7.127", "line 2: 7.127 is ambiguous"),
        (b"task,low,high\nAlien,227,7,127", "line 2 has 4 values for 3 columns"),
        (b"task,low,high\nPong,nan,1", "'nan' is not a number"),
        (b"task,low,high\nPong,1,1", "must be below high"),
        (b"task,low,high\nPong,0,1\nPong,0,2", "line 3 gives 'Pong' a second time"),
        pytest.param(b"a" * (10**6 + 1), "the limit is 1 MB", id="large"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "scores.csv").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        reference.read(path)

import pytest

from asyncrl.lazy import Deferred, LazyBatch


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch.x,
        lambda batch: batch.get("x"),
        lambda batch: batch.pop("x"),
        lambda batch: dict(batch)["x"],
        lambda batch: {**batch}["x"],
        lambda batch: next(iter(batch.values())),
        lambda batch: batch.map(abs).x,
    ],
)
def test_no_way_of_reading_a_field_shows_that_it_was_deferred(read):
    assert read(LazyBatch(x=Deferred(pow, 2, 3))) == 8


def test_a_field_is_made_once_and_only_if_it_is_read():
    made = []
    batch = LazyBatch({key: Deferred(lambda x: made.append(x) or x, key) for key in "xy"})
    assert (batch.x, batch.x, "y" in batch, made) == ("x", "x", True, ["x"])

"""Every transport passes these."""

import asyncio
import contextlib
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import uvloop

from asyncrl import Remote, RemoteError, Unavailable, remote
from asyncrl.launch.network import Network
from asyncrl.rpc import Handle, wire
from asyncrl.rpc.client import Client
from asyncrl.rpc.curve import make_key
from asyncrl.rpc.server import Server
from asyncrl.rpc.transport import InProcess
from asyncrl.rpc.worker import Worker


class Shop(Remote):
    def __init__(self):
        self.sizes, self.held = [], 0
        self.released, self.holding = asyncio.Event(), asyncio.Event()
        self.unblocked = threading.Event()

    @remote
    def echo(self, value, times=1):
        return value * times

    @remote(batch=8)
    def double(self, rows):
        self.sizes.append(len(rows))
        return {"twice": rows * 2}

    @remote(batch=8)
    def one_row_short(self, rows):
        return rows[1:]

    @remote
    def broken(self):
        return 1 / 0

    @remote
    async def abandoned(self):
        (future := asyncio.Future()).cancel()
        await future

    @remote
    def blocking(self):
        return self.unblocked.wait(30)

    @remote(in_flight=2)
    async def hold(self):
        self.held += 1
        self.holding.set()
        await self.released.wait()

    @remote
    async def release(self):
        self.released.set()
        self.unblocked.set()
        return self.held

    def private(self):
        pass


class Stall:
    """A served Shop, which can be closed and opened again."""

    def __init__(self, transport):
        self.transport, self.handle = transport, Handle("shop", Shop)

    def open(self):
        self.shop = Shop()
        failure = asyncio.get_running_loop().create_future()
        self.server = Server(self.shop, "shop", self.transport, failure)


@pytest.fixture(
    params=["in-process", "zeromq", "curve", pytest.param("moolib", marks=pytest.mark.moolib)]
)
def serve(request):
    if request.param == "moolib":
        request.getfixturevalue("isolated")

    async def run(scenario, folder):
        make_key(Path(folder))
        network = Network(Path(folder), request.param == "curve", "lo", None, request.param)
        transport = InProcess() if request.param == "in-process" else network.open()
        with contextlib.closing(transport), contextlib.closing(Worker()) as w, Client(transport):
            w.adopt()
            stall = Stall(transport)
            stall.open()
            try:
                return await asyncio.wait_for(scenario(stall.handle, stall), 60)
            finally:
                await stall.server.close()

    with tempfile.TemporaryDirectory() as folder:
        yield lambda scenario: uvloop.run(run(scenario, folder))


def test_a_call_carries_arguments_and_large_arrays(serve):
    result = serve(lambda shop, _: shop.echo(np.arange(200_000), times=3))
    assert (result == np.arange(200_000) * 3).all()


def test_waiting_calls_are_batched_up_to_the_limit_and_each_gets_its_row(serve):
    async def scenario(shop, stall):
        results = await asyncio.gather(*(shop.double(np.full(2, i)) for i in range(20)))
        assert [result["twice"].tolist() for result in results] == [[2 * i] * 2 for i in range(20)]
        assert stall.shop.sizes == [8, 8, 4]

    serve(scenario)


def test_a_batch_that_is_not_full_still_goes(serve):
    assert serve(lambda shop, _: shop.double(21)) == {"twice": 42}


def test_a_row_of_another_shape_does_not_spoil_the_others(serve):
    results = serve(lambda shop, _: asyncio.gather(*(shop.double(np.ones(n)) for n in (2, 3, 2))))
    assert [len(result["twice"]) for result in results] == [2, 3, 2]


def test_a_batched_method_must_answer_every_row(serve):
    with pytest.raises(RemoteError, match="one row per call"):
        serve(lambda shop, _: shop.one_row_short(1))


def test_an_exception_arrives_with_its_traceback_and_the_server_goes_on(serve):
    async def scenario(shop, _):
        with pytest.raises(RemoteError, match=r"(?s)shop\.broken.*1 / 0.*ZeroDivisionError"):
            await shop.broken()
        with pytest.raises(RemoteError, match="CancelledError"):
            await shop.abandoned()
        assert await shop.echo(1) == 1

    serve(scenario)


def test_calls_in_flight_are_bounded_per_method_and_do_not_block_others(serve):
    async def scenario(shop, stall):
        waiting = asyncio.gather(*(shop.hold() for _ in range(10)))
        await stall.shop.holding.wait()
        assert await shop.release() == 2
        await waiting
        assert stall.shop.held == 10

    serve(scenario)


def test_a_blocking_method_does_not_stop_the_server(serve):
    assert serve(lambda shop, _: asyncio.gather(shop.blocking(), shop.release())) == [True, 0]


def test_a_cancelled_call_leaves_the_rest_of_its_batch_whole(serve):
    async def scenario(shop, _):
        calls = [asyncio.ensure_future(shop.double(i)) for i in range(3)]
        await asyncio.sleep(0)
        calls[1].cancel()
        assert [(await calls[i])["twice"] for i in (0, 2)] == [0, 4]

    serve(scenario)


def test_a_call_to_a_dead_part_fails_by_name_and_is_not_sent_to_its_successor(serve):
    async def scenario(shop, stall):
        call = asyncio.ensure_future(shop.hold())
        await stall.shop.holding.wait()
        await stall.server.close()
        with pytest.raises(Unavailable, match="shop went away"):
            await call
        later = asyncio.ensure_future(shop.release())
        await asyncio.sleep(0)
        stall.open()
        assert await later == 0

    serve(scenario)


def test_only_marked_methods_are_offered():
    with pytest.raises(AttributeError, match="no method 'private' that is marked @remote"):
        Handle("shop", Shop).private  # noqa: B018


def test_a_malformed_or_oversized_message_is_refused_and_the_server_goes_on(serve, monkeypatch):
    async def scenario(shop, stall):
        raw = stall.transport.connect("shop", lambda reply: None, lambda: None)
        for junk in [b"", b"\xc1", b"\x91\x93\x01\xa4echo\xc4\x01\xc1", b"\x91\x01"]:
            raw.send([junk])
        monkeypatch.setattr(wire, "MOST_BYTES", 100_000)
        with pytest.raises(ValueError, match="the limit is 100,000"):
            await shop.echo(np.zeros(20_000))
        with pytest.raises(RemoteError, match="the limit is 100,000"):
            await shop.echo(b"many", 50_000)
        await asyncio.sleep(0.3)
        raw.close()
        return await shop.echo(2, 3)

    assert serve(scenario) == 6

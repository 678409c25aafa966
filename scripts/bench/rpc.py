"""A call to a Remote beside an echo on the bare transport, both between two processes."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import torch
import zmq
import zmq.asyncio

import asyncrl

SIZES = {"small": 16, "450 KB": 450_000}
IN_FLIGHT = 16
ROUNDS, SECONDS = 30, 0.1
"""Short turns, because a shared machine changes its speed from one second to the next."""


class Echo(asyncrl.Remote):
    @asyncrl.remote
    async def echo(self, value: np.ndarray) -> np.ndarray:
        return value


class Bare(asyncrl.Remote):
    def __init__(self, address: str) -> None:
        self.address = address

    @asyncrl.remote
    async def where(self) -> str:
        """Ask before connecting: moolib retries a refused connection after 10 s, if at all."""
        return self.address


class BareEcho(Bare):
    async def main(self) -> None:
        socket = zmq.asyncio.Context().socket(zmq.ROUTER)
        socket.bind(self.address)
        while True:
            await socket.send_multipart(await socket.recv_multipart())


class BareMoolibEcho(Bare):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.peer = moolib_peer("bare")
        self.peer.define("echo", lambda payload: payload)
        self.peer.listen(address)


def moolib_peer(name: str) -> Any:
    import moolib

    peer = moolib.Rpc()
    peer.set_name(name)
    peer.set_transports(["tcp/ip"])
    return peer


def bare_moolib(address: str) -> Callable[[np.ndarray], Awaitable[Any]]:
    peer, loop = moolib_peer("caller"), asyncio.get_running_loop()
    peer.connect(address)

    def call(payload: np.ndarray) -> Awaitable[Any]:
        reply = loop.create_future()

        def done(result: Any, error: str | None) -> None:
            settle = reply.set_exception if error else reply.set_result
            loop.call_soon_threadsafe(settle, RuntimeError(error) if error else result)

        peer.async_callback("bare", "echo", done, torch.from_numpy(payload))  # It takes no arrays.
        return reply

    return call


def bare_zeromq(address: str) -> Callable[[np.ndarray], Awaitable[Any]]:
    socket = zmq.asyncio.Context().socket(zmq.DEALER)
    socket.connect(address)

    async def call(payload: np.ndarray) -> None:
        await socket.send(payload)
        await socket.recv()

    return call


async def calls_per_second(call: Callable[[], Awaitable[Any]], callers: int) -> float:
    async def caller() -> int:
        count = 0
        while time.perf_counter() - began < SECONDS:
            await call()
            count += 1
        return count

    await call()
    began = time.perf_counter()
    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - began)


async def measure(echo: Any, connect: Any, server: Any) -> dict[str, Any]:
    bare = connect(await server.where())
    results: dict[str, Any] = {}
    for name, size in SIZES.items():
        payload = np.zeros(size, np.uint8)
        sides = {"asyncrl": lambda x=payload: echo.echo(x), "bare": lambda x=payload: bare(x)}
        rates: dict[tuple[str, int], list[float]] = {}
        for _ in range(ROUNDS):
            for side, call in sides.items():
                for callers in (1, IN_FLIGHT):
                    rate = await calls_per_second(call, callers)
                    rates.setdefault((side, callers), []).append(rate)
        results[name] = {
            side: {
                "round_trip_us": 1e6 / statistics.median(rates[side, 1]),
                "calls_per_second": statistics.median(rates[side, IN_FLIGHT]),
            }
            for side in sides
        }
    return results


def run(transport: str = "zeromq") -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        server, connect, address = {
            "zeromq": (BareEcho, bare_zeromq, f"ipc://{folder}/bare"),
            "moolib": (BareMoolibEcho, bare_moolib, "127.0.0.1:4000"),
        }[transport]
        program = asyncrl.Program()
        bare = program.serve("bare", server, address)
        program.spawn("caller", measure, program.serve("echo", Echo), connect, bare)
        return program.run("local", transport)["caller"][0]


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:])))

"""A call to a Remote beside a bare `zmq.asyncio` echo, both between two processes over ipc."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import zmq
import zmq.asyncio

import asyncrl

SIZES = {"small": 16, "450 KB": 450_000}
IN_FLIGHT = 16
SECONDS = 1.0


class Echo(asyncrl.Remote):
    @asyncrl.remote
    async def echo(self, value: np.ndarray) -> np.ndarray:
        return value


class BareEcho(asyncrl.Remote):
    def __init__(self, address: str) -> None:
        self.address = address

    async def main(self) -> None:
        socket = zmq.asyncio.Context().socket(zmq.ROUTER)
        socket.bind(self.address)
        while True:
            await socket.send_multipart(await socket.recv_multipart())


async def calls_per_second(call: Callable[[], Awaitable[Any]], callers: int) -> float:
    async def caller() -> int:
        count = 0
        while time.perf_counter() - began < SECONDS:
            await call()
            count += 1
        return count

    await call()
    began = time.perf_counter()
    return sum(await asyncio.gather(*(caller() for _ in range(callers)))) / SECONDS


async def measure(echo: Any, address: str) -> dict[str, Any]:
    socket = zmq.asyncio.Context().socket(zmq.DEALER)
    socket.connect(address)

    async def bare(payload: np.ndarray) -> None:
        await socket.send(payload)
        await socket.recv()

    results: dict[str, Any] = {}
    for name, size in SIZES.items():
        payload = np.zeros(size, np.uint8)
        sides = {"asyncrl": lambda x=payload: echo.echo(x), "bare": lambda x=payload: bare(x)}
        rates: dict[tuple[str, int], list[float]] = {}
        for _ in range(3):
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


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        program, address = asyncrl.Program(), f"ipc://{folder}/bare"
        program.serve("bare", BareEcho, address)
        program.spawn("caller", measure, program.serve("echo", Echo), address)
        return program.run("local")["caller"][0]


if __name__ == "__main__":
    print(json.dumps(run(), indent=2))

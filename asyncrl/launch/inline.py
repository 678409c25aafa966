"""Every part in one event loop of this process: for debuggers, and for repeatable runs."""

import asyncio
import contextlib
import functools
import os
from typing import Any

import uvloop

from asyncrl.launch.launcher import FAILURE_GRACE, STOP_GRACE, TICK, Interrupt, Job
from asyncrl.launch.part import Host, failed, stop_order
from asyncrl.launch.probe import Probe, Question
from asyncrl.launch.responder import Responder
from asyncrl.rpc.client import Client
from asyncrl.rpc.transport import InProcess
from asyncrl.rpc.worker import OwnLoop


class InlineLauncher:
    def run(self, job: Job) -> dict[str, object]:
        with Interrupt() as interrupt:
            # Even in a notebook, whose own loop is running, since alarms need the main thread.
            return OwnLoop().call(uvloop.run, _run(job, interrupt))

    def close(self) -> None:
        pass


async def _run(job: Job, interrupt: Interrupt) -> dict[str, object]:
    transport = InProcess()
    probes: list[Probe] = []

    def ask(question: Question) -> None:
        for probe in probes:
            probe.ask(question)

    pids = {part.name: os.getpid() for part in job.parts}
    responder = Responder(pids.copy, ask)
    with Client(transport), responder.serving(job.watch, pids):
        hosts = {part.name: Host(part, transport, threaded=False) for part in job.parts}
        for name, host in hosts.items():
            probes.append(Probe(host.meter, functools.partial(responder.hear, name)))
        errors: list[tuple[str, BaseException]] = []
        stopping = False
        over = asyncio.Event()

        def watch(name: str, future: asyncio.Future[Any]) -> None:
            def on_done(_: object) -> None:
                try:
                    future.result()
                except BaseException as error:
                    if not (stopping and future.cancelled()):
                        errors.append((name, error))
                if errors or all(hosts[lead].work.done() for lead in job.leads):
                    over.set()

            future.add_done_callback(on_done)

        for name, host in hosts.items():
            watch(name, host.work)
            watch(name, host.failure)
        try:
            while not (over.is_set() or interrupt.requested):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(over.wait(), TICK)
                job.on_tick()
        finally:
            stopping = True
            for names in filter(None, stop_order(job.parts, job.leads)):
                tasks = [hosts[name].work for name in names]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=FAILURE_GRACE if errors else STOP_GRACE)
            for host in hosts.values():
                await host.close()
    if errors:
        raise failed(*errors[0]) from None
    return {} if interrupt.requested else {name: hosts[name].work.result() for name in job.leads}

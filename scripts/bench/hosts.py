"""Hosts for a run of many machines: network namespaces that reach each other and nothing else.

    with make_hosts(8) as hosts:
        subprocess.Popen([*hosts[3].prefix, "asyncrl", "join", "run"])

Each host has one interface, `INTERFACE`, on a bridge that is in a namespace of its own. The hosts
share this machine's cores, memory and files. Making them needs root and iproute2.
"""

import contextlib
import json
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

INTERFACE = "link"


class Traffic(NamedTuple):
    """The bytes that an interface has carried, with the headers of their packets."""

    sent: int
    received: int


@dataclass(frozen=True)
class Host:
    namespace: str
    number: int
    switch: str
    """The namespace of the bridge."""

    @property
    def name(self) -> str:
        return f"host-{self.number}"

    @property
    def address(self) -> str:
        return f"10.99.0.{self.number + 1}"

    @property
    def prefix(self) -> list[str]:
        """The words that run a command here, under the host's own name and in the same process."""
        rename = "sh", "-c", f'hostname {self.name} && exec "$@"', "sh"
        return ["ip", "netns", "exec", self.namespace, "unshare", "--uts", *rename]

    def traffic(self) -> Traffic:
        (link,) = json.loads(_ip(f"-n {self.namespace} -json -stats link show dev {INTERFACE}"))
        return Traffic(link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"])

    def delay(self, milliseconds: float) -> bool:
        """Hold back all that the host sends. The result is false if the kernel has no netem."""
        words = f"tc -n {self.namespace} qdisc add dev {INTERFACE} root netem limit 100000"
        command = [*words.split(), "delay", f"{milliseconds}ms"]
        result = subprocess.run(command, capture_output=True, text=True)
        if "qdisc kind is unknown" in result.stderr:
            return False
        result.check_returncode()
        return True

    @contextlib.contextmanager
    def cut(self) -> Iterator[None]:
        """Its packets vanish at the bridge, as between real machines, and no socket hears of it."""
        _ip(f"-n {self.switch} link set dev {self.name} nomaster")
        try:
            yield
        finally:
            _ip(f"-n {self.switch} link set dev {self.name} master switch")


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[list[Host]]:
    switch = f"asyncrl-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{switch}-{number}", number, switch) for number in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns delete {namespace}")
        _ip(f"-n {switch} link add name switch up type bridge")
        for host in hosts:
            peer = f"peer name {INTERFACE} netns {host.namespace}"
            _ip(f"-n {switch} link add name {host.name} master switch up type veth {peer}")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            _ip(f"-n {host.namespace} link set dev {INTERFACE} up")
            _ip(f"-n {host.namespace} link set dev lo up")
        yield hosts


def _ip(words: str) -> bytes:
    return subprocess.check_output(["ip", *words.split()])

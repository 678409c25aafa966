"""Two network namespaces that are joined to each other and to nothing else."""

import contextlib
import os
import subprocess


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def two_machines():
    """Gives the words that run a command on each, and a context in which their link is cut."""
    names = [f"asyncrl-{os.getpid()}-{i}" for i in range(2)]

    @contextlib.contextmanager
    def cut():
        # Packets vanish, as they would between real machines, and no socket hears of it.
        ip(f"-n {names[1]} route add blackhole 10.99.0.1/32")
        try:
            yield
        finally:
            ip(f"-n {names[1]} route del blackhole 10.99.0.1/32")

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add name link type veth peer name link netns {names[1]}")
        for i, name in enumerate(names):
            ip(f"-n {name} address add 10.99.0.{i + 1}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
        yield *(["ip", "netns", "exec", name] for name in names), cut

"""Two network namespaces that are joined to each other and to nothing else."""

import contextlib

from scripts.bench.hosts import make_hosts


@contextlib.contextmanager
def two_machines():
    """Gives the words that run a command on each, and a context in which their link is cut."""
    with make_hosts(2) as (here, there):
        yield here.prefix, there.prefix, there.cut

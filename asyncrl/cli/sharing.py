"""The commands `asyncrl publish`, `asyncrl pull` and `asyncrl registry serve`."""

import shlex
from argparse import Namespace

from asyncrl.extras import check_installed
from asyncrl.registry.transfer import pull, send
from asyncrl.runs.files import absolute
from asyncrl.runs.provenance import public_url


def run_publish(arguments: Namespace) -> None:
    options = arguments.source, arguments.version, arguments.notes, arguments.allow_missing
    records, changed = send(arguments.run, arguments.to, *options)
    for each in records:
        verdict = "Published" if each.id in changed else "Already there:"
        print(f"{verdict} {each.kind} {each.id}, with {len(each.artifacts)} artifacts.")
    id = records[-1].id
    words = ["asyncrl", "pull", id, "--from", public_url(arguments.to), "--into", f"runs/{id}"]
    print(f"To fetch it: {shlex.join(words)}", id, sep="\n")


def run_pull(arguments: Namespace) -> None:
    run = pull(arguments.id, arguments.source, arguments.into)
    print(f"Pulled {run.id} into {run.dir}, and ran none of its code.")
    print(f"To see what it is: asyncrl runs show {shlex.quote(arguments.into)}")


def run_registry_serve(arguments: Namespace) -> None:
    for module in ("fastapi", "uvicorn", "jinja2", "matplotlib"):
        check_installed(module, "A registry")
    from asyncrl.registry.web.server import serve

    serve(absolute(arguments.folder), arguments.host, arguments.port)

"""A registry's site in this process, and what its pages say."""

import contextlib
import html
import re
import threading

import httpx
import uvicorn

from asyncrl.registry.web import server
from asyncrl.registry.web.database import Database
from tests import sharing


@contextlib.contextmanager
def serving(folder):
    """Gives a client of it."""
    app = server.make_app(Database(folder), sharing.TOKEN)
    with server.listen("127.0.0.1", 0) as listener:
        running = uvicorn.Server(uvicorn.Config(app, log_level="warning", loop="asyncio"))
        (thread := threading.Thread(target=running.run, args=[[listener]])).start()
        try:
            with httpx.Client(base_url=server.address(listener), timeout=60) as client:
                yield client
        finally:
            running.should_exit = True
            thread.join()


def fill(folder, runs, made):
    database = Database(folder)
    for artifact, content in made.blobs.items():
        database.path(artifact.sha256).write_bytes(content)
    database.add(runs)


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def cells(site, name, path="/", /, **query):
    """The text of each cell of that class."""
    page = site.get(path, params=query).raise_for_status().text
    return [text_of(x) for x in re.findall(f'(?s)<td class="{name}">(.*?)</td>', page)]


def ticks(site, field, **query):
    """The ids that a list offers, of each `run` or `group`."""
    page = site.get("/", params=query).raise_for_status().text
    return re.findall(rf'type="checkbox" name="{field}" value="(\w+)"', page)

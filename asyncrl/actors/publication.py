"""What the learner publishes after each round, for actors and model servers to follow.

Weights, opponents and changes to the envs share one version number. So a fragment that starts with
a version has the same of each on any layout. Weights are in shared memory, and a publication has
only the names of their files.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncrl.envs.changes import Change
from asyncrl.errors import Unavailable
from asyncrl.rpc import Handle, Remote, meter, remote, shared
from asyncrl.rpc.codec import record
from asyncrl.rpc.shared import SharedFile

Listing = Mapping[str, tuple[str, str]]
"""For the id of each opponent: the policy whose model it has, and a digest of its weights."""

_SECONDS_PER_LOAN = 600.0
"""A loan that has not been returned by then is that of a machine which has left the run."""


@record
class Subscription(NamedTuple):
    """Asks for the first version, of those that are still kept, from the `least` on."""

    least: int
    policies: list[str]
    """The policies whose weights the caller wants."""
    opponents: list[tuple[str, str]] | None = None
    """The id and the digest of each opponent that the caller has, or None if it wants none."""
    changes: int | None = None
    """How many changes the caller has, or None if it wants none."""


@record
class Publication(NamedTuple):
    version: int
    oldest: int
    """The oldest version that a Loop may still act with."""
    weights: dict[str, SharedFile]
    """By id, for the policies that were asked for and the opponents that the caller lacks."""
    opponents: Listing
    changes: list[Change]
    """The changes that the caller lacks."""


@record
class Borrower(NamedTuple):
    part: str
    token: str
    """It changes when the part is replaced, or may have missed an answer."""


class _Loan(NamedTuple):
    expiry: float
    part: str
    news: Publication


class Outlet(Remote):
    """A part that hands out publications: the learner, or the relay of another machine.

    It keeps the files of each answer, as a loan, until the caller says that it has them. Otherwise
    a newer version could replace them every time before a slow caller got to them.
    """

    def __init__(self) -> None:
        self._loans: dict[str, _Loan] = {}
        self._tokens: dict[str, str] = {}
        """By part, the token of its latest call. Loans under an earlier one are never returned."""

    @remote(in_flight=100_000)  # A relay makes one for each part of its machine, and they wait.
    async def publication(
        self, wanted: Subscription, borrower: Borrower, returned: Sequence[str]
    ) -> tuple[Publication, str]:
        """The answer to a subscription, and the name of its loan."""
        part, token = borrower
        if self._tokens.get(part) != token:
            self._tokens[part] = token
            self._loans = {name: x for name, x in self._loans.items() if x.part != part}
        for loan in returned:
            self._loans.pop(loan, None)
        news, loan, now = await self._next_publication(wanted), uuid.uuid4().hex, time.monotonic()
        while self._loans and self._loans[first := next(iter(self._loans))].expiry < now:
            del self._loans[first]
        if self._tokens[part] == token:
            self._loans[loan] = _Loan(now + _SECONDS_PER_LOAN, part, news)
        return news, loan

    @remote
    async def read_chunk(self, key: str, offset: int) -> object:
        return shared.read_chunk(key, offset)

    async def _next_publication(self, wanted: Subscription) -> Publication:
        raise NotImplementedError


class Follower:
    """Gets publications from an `Outlet`, with files that this process can read."""

    def __init__(self, outlet: Handle, is_distant: bool = False) -> None:
        self._outlet, self._is_distant = outlet, is_distant
        self._returned: list[str] = []
        self._borrower = Borrower(meter.current().part, uuid.uuid4().hex)

    async def next(self, wanted: Subscription) -> Publication:
        """If the outlet dies, this asks the one that replaces it."""
        while True:
            returned, self._returned = self._returned, []
            try:
                news, loan = await self._outlet.publication(wanted, self._borrower, returned)
            except Unavailable:
                self._borrower = self._borrower._replace(token=uuid.uuid4().hex)
                continue
            try:
                with contextlib.suppress(Unavailable):
                    return await self.with_files(news)
            finally:
                self._returned.append(loan)

    async def with_files(self, news: Publication) -> Publication:
        files = {}
        for name, file in news.weights.items():
            here = None if self._is_distant else file.here()
            files[name] = here or await file.copied(self._outlet.read_chunk)
        return news._replace(weights=files)


class Relay(Outlet):
    """The outlet of a machine other than the learner's.

    Each file crosses the network once, and so does a subscription that many parts here make.
    """

    def __init__(self, learner: Handle) -> None:
        super().__init__()
        self._learner = Follower(learner, is_distant=True)
        self._kept: dict[tuple[int, str], SharedFile] = {}
        """By version and id, the files that the parts here may yet ask for."""
        self._opponents: dict[str, SharedFile] = {}
        self._asking: dict[str, asyncio.Task[Publication]] = {}
        self._answers: dict[str, Publication] = {}
        """Both are by the text of the subscription."""

    async def _next_publication(self, wanted: Subscription) -> Publication:
        if not wanted.least:  # A part that starts needs all the changes that have been made by now.
            return await self._ask_learner(wanted)
        if news := self._answers.get(key := repr(wanted)):
            return news
        if key not in self._asking:
            self._asking[key] = task = asyncio.create_task(self._ask_learner(wanted))
            task.add_done_callback(lambda _: self._asking.pop(key))
        return await asyncio.shield(self._asking[key])

    async def _ask_learner(self, wanted: Subscription) -> Publication:
        news = await self._learner.next(wanted)
        self._answers = {key: x for key, x in self._answers.items() if x.version >= news.oldest}
        self._answers[repr(wanted)] = news
        self._kept |= {(news.version, name): file for name, file in news.weights.items()}
        self._kept = {key: file for key, file in self._kept.items() if key[0] >= news.oldest}
        known = self._opponents | news.weights
        self._opponents = {name: known[name] for name in known.keys() & news.opponents.keys()}
        return news

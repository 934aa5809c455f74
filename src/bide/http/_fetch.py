"""Getting a response's body: whole inside the attempt, or as a stream that outlives the call."""

import functools
from dataclasses import dataclass
from typing import Any

from .._errors import GAVE_UP, TotalTimeoutError, find_notes
from .._run.attempt import Attempt
from ._adapter import Adapter, Reader, Release
from ._body import Body
from ._download import Download
from ._exchange import Exchange
from ._time import read_in_time

_WRONG_RANGE = "the server did not send the rest of the body that was cut"
_SHORT_RANGE = "the server sent only a part of the range"


@dataclass(frozen=True)
class _Partial:
    """What a failed attempt got of a download. Hedged copies can each go on from it."""

    response: Any
    download: Download
    chunks: tuple[bytes, ...]
    received: int


class Fetch(Exchange):
    """The call that the client makes for a request."""

    _partial: _Partial | None = None
    _advanced_to = 0  # the bytes received when there was last progress

    async def start(self, attempt: Attempt) -> Any:
        adapter, partial = self.adapter, self._partial
        if partial is None:
            response = await self.send(attempt)
        else:
            response = await self.send(attempt, partial.download.headers_after(partial.received))
            status = adapter.status(response)
            if download := partial.download.continued_by(status, response, partial.received):
                chunks = list(partial.chunks)
                return await self._read_whole(attempt, response, chunks, partial.response, download)
            if status in (206, 412, 416):
                self._partial = None  # the next attempt starts again
                await self.discard(response)
                raise adapter.read_error(_WRONG_RANGE)
        if adapter.is_open(response):
            if adapter.wants_whole(response):
                await self._read_whole(attempt, response, [], response, None)
            else:
                self.may_outlast = True
        if adapter.may_stream and adapter.status(response) >= 400:
            await self.peek(response)
        return response

    async def _read_whole(
        self,
        attempt: Attempt,
        response: Any,
        chunks: list[bytes],
        first: Any,
        download: Download | None,
    ) -> Any:
        """Add the body of `response` to `chunks`, and give them all to the `first` response."""
        adapter = self.adapter
        reader = adapter.reader(response, decode=True)
        read = functools.partial(read_in_time, reader) if self.is_capped else reader.read
        try:
            while (chunk := await read()) is not None:
                chunks.append(chunk)
            if download is not None and sum(map(len, chunks)) != download.size:
                raise adapter.read_error(_SHORT_RANGE)
        except BaseException:
            await self.shielded(reader.close())
            await self.discard(response)
            if download := download or self._download_in(response):
                self._keep_part(attempt, first, download, chunks)
            raise
        adapter.set_body(first, b"".join(chunks))
        return first

    def _keep_part(
        self, attempt: Attempt, first: Any, download: Download, chunks: list[bytes]
    ) -> None:
        received = sum(map(len, chunks))
        is_usable = received > 0 and (download.size is None or received < download.size)
        self._partial = _Partial(first, download, tuple(chunks), received) if is_usable else None
        if is_usable and received - self._advanced_to >= download.real_advance:
            self._advanced_to = received
            self.progress(attempt)

    def _download_in(self, response: Any) -> Download | None:
        if self.adapter.request.method != "GET" or self.adapter.rewinds != []:
            return None
        return Download.of(self.adapter.status(response), response)

    def hold(self, response: Any, release: Release) -> None:
        adapter = self.adapter
        if download := self._download_in(response):
            adapter.attach(response, _ResumedBody(adapter, response, release, download, self))
        elif self.has_deadline or not adapter.watch(response, release):
            adapter.attach(response, Body(adapter.reader(response), release))

    def returned(self, response: Any) -> None:
        adapter = self.adapter
        self._partial = None
        is_open = self.may_outlast and adapter.is_open(response)
        if is_open and adapter.rewinds == [] and self.is_idempotent():
            status = adapter.status(response)

            async def restart(cut: Exception) -> Any:
                if isinstance(cut, TotalTimeoutError) or find_notes(cut, GAVE_UP):
                    raise cut
                again = await Fetch(adapter, self).run(after=cut)
                if adapter.status(again) != status:  # the caller has acted on the status
                    await adapter.close(again)
                    raise cut
                return again

            adapter.offer_restart(response, restart)


class _ResumedBody(Body):
    """A streamed download. After a cut it asks for the rest, in a call of its own."""

    def __init__(
        self, adapter: Adapter, response: Any, release: Release, download: Download, call: Exchange
    ) -> None:
        super().__init__(adapter.reader(response), release)
        self.download = download
        self.received = 0
        self._adapter = adapter
        self._call = call
        self._cut: Exception | None = None

    async def receive_from(self, reader: Reader) -> bool:
        """Add to `chunks`, and return whether more may follow."""
        if chunk := await read_in_time(reader):
            self.received += len(chunk)
            self.chunks.append(chunk)
        elif chunk is None and self.download.size not in (None, self.received):
            raise self._adapter.read_error(_SHORT_RANGE)
        return chunk is not None

    async def _receive(self, reader: Reader) -> bool:
        if self._cut is None:  # else its reader was cancelled during the resumption
            try:
                return await self.receive_from(reader)
            except Exception as cut:
                # Another task or thread may have closed it.
                if not self.is_open or isinstance(cut, TotalTimeoutError):
                    raise
                if self.received == self.download.size:
                    return False
                self._cut = cut
        # The guards count only those attempts of the resumption that get nowhere.
        await reader.close()
        release, self._release = self._release, None
        if release is not None and (pending := release(None)):
            await pending
        resumption = _Resumption(self._adapter, self._call, self)
        response = await resumption.run(after=self._cut)
        if resumption.reader is None:
            await resumption.discard(response)
            raise self._cut
        is_wanted, self._cut = self.is_open, None
        self._reader, self._release = resumption.reader, resumption.release
        return is_wanted and resumption.has_more


class _Resumption(Exchange):
    """An attempt succeeds once the download has really advanced, so `attempts` bounds the rest."""

    may_poll = False
    may_outlast = True

    def __init__(self, adapter: Adapter, call: Exchange, body: _ResumedBody) -> None:
        super().__init__(adapter, call)
        self.reader: Reader | None = None
        self.release: Release | None = None
        self.has_more = True
        self._body = body
        self._received_before = body.received

    async def start(self, attempt: Attempt) -> Any:
        adapter, body = self.adapter, self._body
        response = await self.send(attempt, body.download.headers_after(body.received))
        download = body.download.continued_by(adapter.status(response), response, body.received)
        if download is None:
            return await self.peek(response)
        body.download = download
        reader = adapter.reader(response)
        try:
            while self.has_more and body.received - self._received_before < download.real_advance:
                self.has_more = await body.receive_from(reader)
        except BaseException:
            await self.shielded(reader.close())
            await self.discard(response)
            raise
        self.reader = reader
        return response

    def outlasts(self, result: Any) -> bool:
        return self.reader is not None

    def hold(self, response: Any, release: Release) -> None:
        self.release = release

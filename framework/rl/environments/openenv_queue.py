"""Shares the sessions of an OpenEnv server, which by default has one, among any number of episodes."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress

from framework.core.loop_clock import free_time, free_timeout
from framework.core.private.openenv_names import ErrorReply, OneSessionClient
from framework.rl.environments.base import EnvironmentFault
from framework.rl.environments.remote import is_local, talking_to

_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
# A server that sends one of these has given a session, in which only the request has failed.
_CODES_WITHIN_A_SESSION = "EXECUTION_ERROR", "VALIDATION_ERROR"


class SessionQueue:
    """Opens a session for whoever asks, as soon as the server has room.

    Other training processes compete for the same sessions, so only the server knows when. Once it has refused one,
    those who wait form a queue, of which only the first asks again.

    Args:
        name: What messages call the server.
        url: Its address.
        headers: The HTTP headers to send.
        max_sessions: The most sessions to have at once, if there is a limit besides the server's.
    """

    def __init__(self, name: str, url: str, headers: Mapping[str, str], max_sessions: int | None) -> None:
        self.name = name
        self.url = url
        self.headers = headers
        self._places = asyncio.Semaphore(max_sessions) if max_sessions else nullcontext()
        self._first_in_queue = asyncio.Lock()
        self._was_freed = asyncio.Event()
        self._open_count = 0
        self._last_freed = -math.inf
        self._last_silence = -math.inf

    @asynccontextmanager
    async def session(self, timeout: float, max_wait: float) -> AsyncIterator[OneSessionClient]:
        """Hold a session.

        Args:
            timeout: The seconds in which the server must give or refuse one.
            max_wait: The seconds for which other clients may hold all sessions.
        """
        started = free_time()
        async with self._places:
            client = None if self._first_in_queue.locked() else await self._ask(timeout, started)
            if client is None:
                async with self._first_in_queue:
                    client = await self._keep_asking(timeout, started, max_wait)
            self._open_count += 1
            try:
                yield client
            finally:
                self._open_count -= 1
                self._last_freed = free_time()
                await client.close()
                self._was_freed.set()

    async def _keep_asking(self, timeout: float, started: float, max_wait: float) -> OneSessionClient:
        pause = _SHORTEST_PAUSE
        self._was_freed.clear()
        while (client := await self._ask(timeout, started)) is None:
            if not self._open_count and free_time() - max(started, self._last_freed) > max_wait:
                raise EnvironmentFault(
                    f"other clients have held every session of {self.name} for {max_wait:g} s. Close them, or raise "
                    "the server's max_concurrent_envs."
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._was_freed.wait(), pause)
            pause = _SHORTEST_PAUSE if self._was_freed.is_set() else min(2 * pause, _LONGEST_PAUSE)
            self._was_freed.clear()
        return client

    async def _ask(self, timeout: float, started: float) -> OneSessionClient | None:
        """Return a client that has a session, or None if the server is full."""
        silence = f"{self.name} has not answered within train.rollout.timeout, which is {timeout:g} s."
        if started < self._last_silence:  # Or each in the queue would wait that long in turn.
            raise EnvironmentFault(silence)
        client = OneSessionClient(self.url, self.headers, may_use_proxy=not is_local(self.url))
        is_admitted = False
        try:
            async with free_timeout(timeout):
                with talking_to(self.name):
                    is_admitted = await self._is_admitted(client)
        except TimeoutError:
            self._last_silence = free_time()
            raise EnvironmentFault(silence) from None
        finally:
            if not is_admitted:
                await client.close()
        return client if is_admitted else None

    async def _is_admitted(self, client: OneSessionClient) -> bool:
        await client.connect()
        try:
            await client.state()  # A full server accepts the connection too, and refuses in its first message.
        except ErrorReply as error:
            if error.code == "CAPACITY_REACHED":
                return False
            if error.code not in _CODES_WITHIN_A_SESSION:
                raise
        return True

"""One session with an MCP server, through the client of the `mcp` package."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TextIO, TypeVar

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from framework.core.loop_clock import free_timeout
from framework.rl.environments.base import EnvironmentFault
from framework.rl.environments.remote import Json, http_client, result_text, tool_description
from framework.rl.tools import Description

T = TypeVar("T")
Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]
Transport = AbstractAsyncContextManager[Streams]
# The client makes up these errors itself, the second when a server that was restarted answers 404.
_CODES_OF_LOST_SESSIONS = types.CONNECTION_CLOSED, 32600
_SECONDS_BETWEEN_PINGS = 1.0
_SECONDS_TO_CLOSE = 6.0  # The client gives a process 2 seconds to exit, and 2 more after SIGTERM.

# The client logs a lost server once for each episode, with tracebacks. The fault says it once, and without secrets.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


def process_transport(command: Sequence[str], env: Mapping[str, str], errors: TextIO) -> Transport:
    """Return a transport that starts a server, without a shell. Its stderr goes to `errors`."""
    parameters = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(env))
    return stdio_client(parameters, errors)


@asynccontextmanager
async def http_transport(url: str, headers: Mapping[str, str]) -> AsyncIterator[Streams]:
    """Connect by Streamable HTTP. The client follows a redirect only within the same host."""
    async with http_client(url, headers) as client, streamable_http_client(url, http_client=client) as streams:
        yield streams[0], streams[1]


class McpConnection:
    """A session that any task of the event loop may use.

    The client must be entered and left in one task, and cancels that task when its transport fails. So it gets a task
    of its own, whose end is an error for whoever waits for an answer.
    """

    def __init__(self, transport: Transport) -> None:
        self._session: asyncio.Future[ClientSession] = asyncio.Future()
        self._may_close = asyncio.Event()
        self._holder = asyncio.create_task(self._hold(transport))

    async def initialize(self) -> None:
        await self._request(ClientSession.initialize)

    async def tools(self) -> list[Description]:
        """Return the description of every tool, from all pages of the server's list."""
        page = await self._request(lambda session: session.list_tools())
        tools = list(page.tools)
        while page.nextCursor:
            page = await self._next_page(page.nextCursor)
            tools += page.tools
        return [tool_description(tool.name, tool.description, tool.inputSchema) for tool in tools]

    async def call(self, name: str, arguments: Json) -> tuple[str, bool]:
        """Return a call's result as text, and whether the server has rejected the call."""
        pings = asyncio.create_task(self._keep_pinging())
        try:
            result = await self._request(lambda session: session.call_tool(name, dict(arguments)), pings)
        except McpError as error:
            if error.error.code == types.INVALID_PARAMS:
                return error.error.message, True
            if error.error.code in _CODES_OF_LOST_SESSIONS:
                raise
            raise EnvironmentFault(f"the MCP server has answered with the error {error.error.code}: {error}") from None
        finally:
            pings.cancel()
        content = [part.model_dump(mode="json") for part in result.content]
        return result_text(content, result.structuredContent), result.isError

    async def close(self) -> None:
        """End the session, and with it a server that was started for it."""
        self._may_close.set()
        with suppress(Exception):  # Any request that the failure has touched has raised it.
            async with free_timeout(_SECONDS_TO_CLOSE):
                await self._holder

    async def _hold(self, transport: Transport) -> None:
        async with transport as streams, ClientSession(*streams) as session:
            self._session.set_result(session)
            await self._may_close.wait()

    async def _next_page(self, cursor: str) -> types.ListToolsResult:
        parameters = types.PaginatedRequestParams(cursor=cursor)
        return await self._request(lambda session: session.list_tools(params=parameters))

    async def _request(self, send: Callable[[ClientSession], Awaitable[T]], *watchers: asyncio.Task[None]) -> T:
        """Return the answer to a request, unless the connection or one of `watchers` ends first."""

        async def answer() -> T:
            return await send(await asyncio.shield(self._session))

        request = asyncio.create_task(answer())
        try:
            ended, _ = await asyncio.wait([request, self._holder, *watchers], return_when=asyncio.FIRST_COMPLETED)
        finally:
            request.cancel()
        if request in ended:
            return request.result()
        if self._holder in ended:
            self._holder.result()
        raise ConnectionError("the session has ended")

    async def _keep_pinging(self) -> None:
        """Return once the session is gone. The client would wait for ever for a stream that has broken off."""
        session = await asyncio.shield(self._session)
        with suppress(Exception):
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_PINGS)
                try:
                    await session.send_ping()
                except McpError as error:
                    if error.error.code != types.METHOD_NOT_FOUND:
                        return

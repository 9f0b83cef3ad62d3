"""The environment `mcp`: the tools of an MCP server, with a session for each episode."""

import asyncio
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, AsyncExitStack
from typing import Annotated, TextIO

import pydantic

from framework.config.checker import Count, Name
from framework.core.secret import Secret, hidden_arguments, scrubbed
from framework.rl.environments.base import ENVIRONMENTS, Server, Session
from framework.rl.environments.remote import as_rejection, chosen_tools, import_client, talking_to
from framework.rl.tools import Description

_STDERR_BYTES_READ = 2000


@ENVIRONMENTS.register_module(module_name="mcp")
class McpServer(Server):
    """Offers the tools of an MCP server. It has no rewards of its own.

    Args:
        command: The program and its arguments. Each episode starts it anew, without a shell, and talks to it by stdio.
        url: In place of `command`, the endpoint of a running server, for Streamable HTTP.
        env: Variables for `command`, which otherwise gets only a few, such as PATH and HOME.
        headers: HTTP headers for `url`.
        tools: The names of the tools to offer. The default is all.
        max_sessions: The most sessions that a training process has at once. Further episodes wait.
    """

    reads_rows = False

    def __init__(
        self,
        command: Name | Annotated[list[str], pydantic.Field(min_length=1)] | None = None,
        url: Annotated[str, pydantic.Field(pattern=r"^https?://[^/]")] | None = None,
        env: dict[str, Secret] | None = None,
        headers: dict[str, Secret] | None = None,
        tools: Annotated[list[Name], pydantic.Field(min_length=1)] | None = None,
        max_sessions: Count = 64,
    ) -> None:
        self.command = shlex.split(command) if isinstance(command, str) else command or []
        if bool(self.command) == bool(url):
            raise ValueError("give either the 'command' that starts the MCP server, or the 'url' of a running one.")
        if (env and url) or (headers and command):
            raise ValueError("'env' goes with 'command', and 'headers' with 'url'. Remove the one that has no effect.")
        import_client("framework.rl.environments.mcp_connection", "mcp")
        self.url = url
        self.env = env or {}
        self.headers = headers or {}
        self.tools = tools
        self.name = f"the MCP server '{scrubbed(url) if url else ' '.join(hidden_arguments(self.command))}'"
        self.places = asyncio.Semaphore(max_sessions)
        # Many processes that start at once would all pass their time limit together.
        self.starts = asyncio.Semaphore(max_sessions if url else os.cpu_count() or 1)

    async def describe(self) -> list[Description]:
        session = self.session()
        try:
            await session.open()
            await session.reset({}, 0)
            return chosen_tools(await session.tools(), self.tools, self.name)
        finally:
            await session.end()

    def session(self) -> "McpSession":
        return McpSession(self)


class McpSession(Session):
    """An episode's own session, and with a `command` its own process."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._held = AsyncExitStack()
        self._starting = AsyncExitStack()
        self._stderr: TextIO | None = None

    async def open(self) -> None:
        await self._held.enter_async_context(self._server.places)
        await self._starting.enter_async_context(self._server.starts)

    async def reset(self, row: Mapping[str, object], seed: int) -> None:
        from framework.rl.environments.mcp_connection import McpConnection, Transport, http_transport, process_transport

        server = self._server
        transport: Transport
        if server.url:
            transport = http_transport(server.url, server.headers)
        else:
            self._stderr = self._held.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
            transport = process_transport(server.command, server.env, self._stderr)
        self._connection = McpConnection(transport)
        self._held.push_async_callback(self._connection.close)
        async with self._starting:
            with self._talking():
                await self._connection.initialize()

    async def tools(self) -> list[Description]:
        """Return all the server's tools."""
        with self._talking():
            return await self._connection.tools()

    async def call(self, name: str, arguments: Mapping[str, object]) -> tuple[str, bool]:
        with self._talking():
            text, is_error = await self._connection.call(name, arguments)
        return as_rejection(text) if is_error else text, is_error

    async def end(self) -> None:
        await self._starting.aclose()
        await self._held.aclose()

    def _talking(self) -> AbstractContextManager[None]:
        return talking_to(self._server.name, self._last_words)

    def _last_words(self) -> str:
        """Quote the last line of the process's stderr, which is otherwise not shown."""
        if self._stderr is None:
            return ""
        with open(self._stderr.fileno(), "rb", closefd=False) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _STDERR_BYTES_READ))
            lines = file.read().decode(errors="replace").strip().splitlines()
        return f" Its stderr ends with: {lines[-1].strip()}" if lines else ""

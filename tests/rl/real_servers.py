"""Servers built with the `openenv` and `mcp` packages. As a program: KIND PORT CALLS, where the last call kills it."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from typing import Literal

CALLS = itertools.count(1)


def count_call():
    if next(CALLS) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)


def openenv_app():
    sys.modules["gradio"] = None  # It takes seconds to import, and serves only the web page.
    from fastapi import FastAPI
    from fastapi.responses import RedirectResponse
    from fastmcp import FastMCP
    from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    class Say(Action):
        word: str

    class Move(Action):
        """Moves the piece."""

        way: Literal["left", "right"]
        steps: int

    class Seen(Observation):
        text: str

    class Words(Environment):
        """Two turns, each of which earns a tenth for each letter. Like OpenEnv's base class, it has one session."""

        state = State()

        def reset(self, seed=None, topic="none"):
            self.turns = 0
            return Seen(text=f"{topic} {seed}", metadata={"solution": "hidden"})

        def step(self, action):
            count_call()
            if action.word == "raise":
                raise ValueError("illegal word")
            self.turns += 1
            text = None if action.word == "bug" else f"turn {self.turns}"
            return Seen(text=text, reward=sum(map(str.isalpha, action.word)) / 10, done=self.turns == 2)

    class Board(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self):
            self.place = 0
            return Seen(text="at 0")

        def step(self, action):
            self.place += action.steps * (1 if action.way == "right" else -1)
            return Seen(text=f"at {self.place}", reward=-1, done=self.place == 3)

    class Till(MCPEnvironment):
        state = State()

        def __init__(self):
            tools = FastMCP("till")
            self.total = 0

            @tools.tool
            def add(amount: int) -> int:
                """Adds to the total."""
                self.total += amount
                return self.total

            super().__init__(tools)

        def reset(self):
            return Observation(metadata={"status": "ready"})

        def _step_impl(self, action, **options):
            raise NotImplementedError

        async def step_async(self, action, **options):
            observation = await super().step_async(action, **options)
            observation.reward = observation.done = self.total == 5
            return observation

    app = FastAPI()
    app.mount("/words", create_app(Words, Say, Seen))
    app.mount("/board", create_app(Board, Move, Seen, max_concurrent_envs=3))
    app.mount("/till", create_app(Till, CallToolAction, CallToolObservation))

    @app.get("/moved/{port}/schema")
    def schema_elsewhere(port: int):
        return RedirectResponse(f"http://127.0.0.1:{port}/schema")

    async def session_elsewhere(socket):
        await socket.send_denial_response(RedirectResponse(f"ws://127.0.0.1:{socket.path_params['port']}/ws"))

    app.router.add_websocket_route("/moved/{port}/ws", session_elsewhere)
    app.router.add_route("/moved/{port}/mcp", lambda request: schema_elsewhere(request.path_params["port"]), ["POST"])
    return app


def mcp_server():
    from mcp.server.fastmcp import Context, FastMCP, Image

    server = FastMCP("shop", log_level="CRITICAL")
    totals = {}

    @server.tool()
    def look_up(key: str) -> str:
        """Looks up a key."""
        count_call()
        return {"a": "x", "b": "y"}[key]

    @server.tool()
    async def add(amount: int, context: Context) -> int:
        """Adds to the session's total."""
        await asyncio.sleep(0.01)  # The answer's stream has begun.
        count_call()
        owner = context.session if sys.argv[1] == "mcp" else None
        totals[owner] = totals.get(owner, 0) + amount
        return totals[owner]

    @server.tool()
    def who(context: Context):
        """Says what the client has sent."""
        if request := context.request_context.request:
            return request.headers["x-team"]
        return [f"{os.environ['TEAM']} {os.environ.get('NOT_PASSED')} {os.getpid()}", Image(data=b"1", format="png")]

    return server


def command(kind, port=0, fatal_call=0):
    return [sys.executable, "-P", __file__, kind, str(port), str(fatal_call)]


@contextmanager
def running(kind, port=0, fatal_call=0):
    """Start a server on loopback, and yield its address."""
    with subprocess.Popen(command(kind, port, fatal_call), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def main(kind, port):
    if kind == "stdio":
        mcp_server().run()
        return
    import uvicorn

    app = openenv_app() if kind == "openenv" else mcp_server().streamable_http_app()
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""The private names of OpenEnv's client, which has no public way to make it safe for training."""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

from websockets.asyncio.client import connect

# The package imports its servers' web page if it can, and with it gradio: seconds of work, and code for telemetry.
_has_gradio = "gradio" in sys.modules
sys.modules.setdefault("gradio", None)  # type: ignore[arg-type]
try:
    from openenv.core.generic_client import GenericEnvClient
finally:
    if not _has_gradio:
        del sys.modules["gradio"]


class ErrorReply(Exception):
    """An error that the server has sent. `data` is all that it said, with a `code` and a `message`."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        details = "".join(f" ({error.get('loc')}: {error.get('msg')})" for error in data.get("errors", ()))
        super().__init__(f"{data.get('code')}: {data.get('message')}{details}")
        self.code = data.get("code")
        self.data = data


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class OneSessionClient(GenericEnvClient):
    """OpenEnv's client, for a single session at a single address.

    The stock client follows redirects to any host, and gives an error's code only inside a text. It also replaces a
    lost connection without a word, so that the episode would go on in an environment that was never reset.
    """

    def __init__(self, url: str, headers: Mapping[str, str], may_use_proxy: bool) -> None:
        super().__init__(url, message_timeout_s=None, mode="simulation", headers=dict(headers))
        self.may_use_proxy = may_use_proxy

    async def _connect_async(self) -> "OneSessionClient":
        self._ws = await _ConnectWithoutRedirects(
            self._ws_url,
            additional_headers=self._headers,
            proxy=self.may_use_proxy or None,
            max_size=self._max_message_size,
            open_timeout=None,
            ping_timeout=None,  # A server that is busy with a step may answer no ping.
            close_timeout=1,
        )
        self._ws_loop = asyncio.get_running_loop()
        return self

    async def _ensure_connected(self) -> None:
        if self._ws is None:
            raise ConnectionError("the session is closed")

    async def _receive(self) -> dict[str, Any]:
        response = await super()._receive()
        if response.get("type") == "error":
            raise ErrorReply(response.get("data", {}))
        return response

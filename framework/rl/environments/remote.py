"""What the environments on a server have in common: addresses, faults, and MCP's tools and results."""

import importlib
import ipaddress
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from ssl import SSLContext
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from framework.core import ConfigError, UserError, first_line, missing_extra, suggest
from framework.core.secret import scrubbed
from framework.rl.environments.base import KEY, EnvironmentFault
from framework.rl.tools import Description

if TYPE_CHECKING:
    import httpx

Json = Mapping[str, Any]


@contextmanager
def talking_to(server: str, last_words: Callable[[], str] = str) -> Iterator[None]:
    """Turn whatever goes wrong in the block into a fault of the server of that name, which another try may mend."""
    try:
        yield
    except (EnvironmentFault, UserError):
        raise
    except Exception as error:  # The clients pass on the exceptions of several libraries.
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        message = f"cannot reach {server}: {type(cause).__name__} ({first_line(cause)}).{last_words()}"
        raise EnvironmentFault(scrubbed(message), retry=True) from None


def import_client(module: str, extra: str) -> None:
    """Import the module that uses an extra's client, so that no time limit covers that work."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{missing_extra('this environment', extra)} ({first_line(error)})") from None


def as_rejection(text: str) -> str:
    """Return what the model is told of a mistake of its own, in the form that every tool's errors have."""
    return f"Error: {text}"


def is_local(url: str) -> bool:
    """Return whether an address is on this machine, and so must not be reached through a proxy."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def http_client(url: str, headers: Mapping[str, str]) -> "httpx.AsyncClient":
    """Return a client for `url` that follows no redirect. The caller limits its time."""
    import httpx

    return httpx.AsyncClient(headers=headers, timeout=None, trust_env=not is_local(url), verify=_certificates())


@cache
def _certificates() -> SSLContext:
    """Loading them takes longer than opening a session."""
    import httpx

    return httpx.create_ssl_context()


def tool_description(name: str, description: str | None, parameters: Json) -> Description:
    """Return a tool in the form that chat templates take, some of which need each of these keys."""
    schema = {"type": "object", "properties": {}, **parameters}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def chosen_tools(tools: Sequence[Description], names: Sequence[str] | None, server: str) -> list[Description]:
    """Return the tools of these names, or all, in an order that does not depend on the server's."""
    by_name = {tool["function"]["name"]: tool for tool in tools}
    if not by_name:
        raise ConfigError(f"{KEY}: {server} has no tools, so the model could do nothing in it.")
    for name in names or ():
        if name not in by_name:
            raise ConfigError(f"{KEY}.tools: {server} has no tool '{name}'. {suggest(name, by_name)}")
    return [by_name[name] for name in dict.fromkeys(names or sorted(by_name))]


def as_text(value: object) -> str:
    """Return text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(content: Sequence[Json], structured: object) -> str:
    """Return the result of an MCP tool as the model reads it. A part that is not text, such as an image, is named."""
    if not content and structured is not None:
        return as_text(structured)
    return "\n".join(map(_part_text, content))


def _part_text(part: Json) -> str:
    body = part.get("resource") or part
    if body.get("text") is not None:
        return str(body["text"])
    return f"[{part['type']}: {body['uri']}]" if body.get("uri") else f"[{part['type']}]"

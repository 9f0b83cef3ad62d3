"""Finds the network interface on which this machine reaches the others of a run."""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist


def interface_towards_peers(store: "dist.Store", rank: int, ranks: int) -> str | None:
    """Return the interface's name, or None if all ranks are on this machine. All ranks call it together.

    gloo would listen on whatever the host name resolves to, which is often a loopback address. The first machine's
    `MASTER_ADDR` may resolve so too, so it takes the address at which another rank has reached it.

    Args:
        store: The rendezvous store.
        rank: This process's rank.
        ranks: The number of ranks.
    """
    own, master = _route_to(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", master)
    if _is_loopback(own):
        reached_at = (store.get(f"address/{other}").decode() for other in range(ranks))
        master = next((address for address in reached_at if not _is_loopback(address)), "")
        if not master:
            return None
        own, _ = _route_to(master)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)


def _route_to(host: str) -> tuple[str, str]:
    """Return the addresses of both ends of a connection to `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 sorts first.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0], probe.getpeername()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

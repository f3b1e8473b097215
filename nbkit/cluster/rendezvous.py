"""Inside a rank on a cluster: find the other hosts, and join them."""

import os
import socket
import sys
from typing import Any

import psutil
import torch.distributed as dist

from ..errors import SetupError
from ..runtime import placement
from ..runtime.messages import Joined
from ..runtime.rank import server as agent
from .node_agent import address_towards

_servers: list[dist.Store] = []  # rank 0's store, for as long as it lives


def _interfaces() -> dict[str, str]:
    """The interface of each of this machine's addresses."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {a.address: name for name, own in psutil.net_if_addrs().items() for a in own if a.family in families}


def _store(address: str, port: int, **options: Any) -> Any:
    store = dist.TCPStore(address, port, timeout=agent.FOREVER, **options)
    os.ftruncate(2, 0)  # this rank's log, where torch has just complained if the address has no name in DNS
    return store


def convene(peer: str | None, interface: str, file: str) -> tuple[str | int, dict[str, str]]:
    """On rank 0: where the ranks meet (a file on one host, a port between several), and the variables they share."""
    if peer is None:
        return os.path.join(os.environ["IPYTHONDIR"], file), placement.master_environ()
    chosen = [address for address, name in _interfaces().items() if name == interface.split(",")[0]]
    address = chosen[0] if chosen else address_towards(peer)
    server = placement.listen(address)  # or the store would listen on every interface
    port = server.getsockname()[1]
    _servers.append(_store(address, port, is_master=True, master_listen_fd=server.detach()))
    return port, placement.master_environ(address)


def join(
    part: placement.Placement,
    local_rank: int,
    forwarded: dict[str, str],
    world: dict[str, str],
    cwd: str,
    path: list[str],
    store: str | int,
    backend: str,
) -> Joined:
    """`agent.join`, in this host's surroundings with the notebook's own variables and `sys.path` entries added."""
    for name in os.environ.pop("NBKIT_FORWARDED").split():  # what the parent was started with
        os.environ.pop(name, None)
    os.environ.update(forwarded)
    environ = part.environ(local_rank, alone=isinstance(store, str)) | world
    if isinstance(store, int):
        master = world["MASTER_ADDR"]
        try:
            socket.create_connection((master, store), timeout=10).close()  # torch would keep trying
        except OSError as error:
            raise SetupError(
                f"{world['NBKIT_HOST']} cannot reach rank 0 at {master}, port {store} ({error}). Let the hosts reach "
                "each other on any port, or name the interface that they share in GLOO_SOCKET_IFNAME."
            ) from None
        # gloo would go by the host's name, which often stands for a loopback address. NCCL might pick a bridge.
        environ.setdefault("GLOO_SOCKET_IFNAME", _interfaces()[address_towards(master)])
        environ.setdefault("NCCL_SOCKET_IFNAME", environ["GLOO_SOCKET_IFNAME"])
        store = _store(master, store)
    path = list(dict.fromkeys([*sys.path, *path]))
    return agent.join(environ, os.path.expanduser(cwd), path, store, backend, part.gpu(local_rank))

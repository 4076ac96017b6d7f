"""Host a TCPStore, connect to one, and meet in one."""

import socket
from datetime import timedelta

import torch
from torch.distributed import Store, TCPStore

from ddplaunch.plan.rank_config import RankConfig

CONNECT = timedelta(minutes=10)  # the store's node may still be importing torch
_FOREVER = timedelta(days=24)  # the most that poll() takes
_GO = b"go"


class PeerGone(RuntimeError):
    """Another rank left or failed, so that what this one waits for will never come."""


def host_store(listener: socket.socket) -> TCPStore:
    """Host the store on a socket of ours, since torch's own would listen on every address."""
    address, port = listener.getsockname()[:2]
    return TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # Before that, libuv refuses a socket.
    )


def connect_store(config: RankConfig) -> TCPStore:
    return TCPStore(config.master_addr, config.master_port, is_master=False, timeout=CONNECT)


def next_key(store: Store, name: str, rank: int) -> str:
    """Return a key that is equal on every rank's nth call.

    The store keeps the count, as a rank may be several programs.
    """
    return f"{name}/{store.add(f'{name}/calls/{rank}', 1)}"


def meet(store: Store, key: str, size: int) -> None:
    """Wait until `size` ranks have come, or one has called it off."""
    if store.add(f"{key}/count", 1) == size:
        release(store, key)
    await_release(store, key)


def release(store: Store, key: str, problem: str = "") -> None:
    """Let the ranks that wait on `key` go on, or make them raise `problem`."""
    store.set(key, problem or _GO.decode())


def await_release(store: Store, key: str, however_long: bool = False) -> None:
    if however_long:
        store.wait([key], _FOREVER)
    if (word := store.get(key)) != _GO:
        raise PeerGone(word.decode())

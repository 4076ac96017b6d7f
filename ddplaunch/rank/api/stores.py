"""Host a TCPStore, connect to one, and meet in one."""

import socket
import time
from datetime import timedelta

import torch
from torch.distributed import Store, TCPStore

from ddplaunch.plan.rank_config import RankConfig

CONNECT = timedelta(minutes=10)  # the store's node may still be importing torch
_FOREVER = timedelta(days=24)  # the most that poll() takes
_GO = b"go"
_PIECE = 4 << 20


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


def appears(store: Store, key: str, patience_s: float) -> bool:
    """Tell whether a key is there within this time. The store's own wait would log a timeout."""
    give_up_at = time.monotonic() + patience_s
    while not (is_there := store.check([key])) and time.monotonic() < give_up_at:
        time.sleep(0.01)
    return is_there


def put_large(store: Store, key: str, text: str) -> None:
    """Set a value that may be larger than the store takes in one piece."""
    starts = range(0, len(text), _PIECE)
    for start in starts:
        store.set(f"{key}/{start // _PIECE}", text[start : start + _PIECE])
    store.set(key, str(len(starts)))


def get_large(store: Store, key: str) -> bytes:
    return b"".join(store.get(f"{key}/{number}") for number in range(int(store.get(key))))


def drop_large(store: Store, key: str) -> None:
    for number in range(int(store.get(key))):
        store.delete_key(f"{key}/{number}")


def release(store: Store, key: str, problem: str = "") -> None:
    """Let the ranks that wait on `key` go on, or make them raise `problem`."""
    store.set(key, problem or _GO.decode())


def await_release(store: Store, key: str, however_long: bool = False) -> None:
    if however_long:
        store.wait([key], _FOREVER)
    if (word := store.get(key)) != _GO:
        raise PeerGone(word.decode())

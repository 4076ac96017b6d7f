"""A rank's line to its agent, where it has one."""

import faulthandler
import os
import signal
import threading

from ddplaunch import protocol, wire
from ddplaunch.plan.rank_config import RankConfig
from ddplaunch.processes import STACK_SIGNAL

_messages: tuple[int, int] | None = None  # the rank's pid, and the descriptor
_lock = threading.Lock()


def connect(from_agent: int, messages: int, dumps: int) -> None:
    global _messages

    def silence_dumps() -> None:
        if _messages and _messages[0] == os.getppid():
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), dumps, inheritable=False)

    for descriptor in (from_agent, messages, dumps):
        os.set_inheritable(descriptor, False)
    _messages = os.getpid(), messages
    faulthandler.enable(dumps)
    faulthandler.register(STACK_SIGNAL, dumps)
    faulthandler.register(signal.SIGTERM, dumps, chain=True)  # where it stood; it dies as ever
    os.register_at_fork(after_in_child=silence_dumps)


def is_connected() -> bool:
    """A rank's own children never speak for it."""
    return _messages is not None and _messages[0] == os.getpid()


def tell(message: object) -> bool:
    """False if no agent hears it."""
    if _messages is None or not is_connected():
        return False
    try:
        with _lock, open(_messages[1], "wb", closefd=False) as channel:
            channel.write(wire.encode(message))
    except OSError:
        return False
    return True


def reach(
    config: RankConfig, news: protocol.Listening | protocol.AskRequeue
) -> protocol.Heard | None:
    """As `tell`, but also from below a rank's own process, as under --no-python."""
    if tell(news):
        return protocol.Heard(warned=False)  # the watch thread hears of a warning
    if not config.agent_socket:
        return None
    from ddplaunch.control import ask

    answer = ask(config.agent_socket, protocol.FromRank(config.restart_count, news))
    return answer if isinstance(answer, protocol.Heard) else None

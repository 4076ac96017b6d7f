"""Let the agent ask a DataLoader worker for its stack, with no signal to cut a call short."""

import contextlib
import os
import socket
import threading

from ddplaunch import control, protocol, wire
from ddplaunch.stacks import main_thread_frames


def start_answering() -> None:
    threading.Thread(target=_answer, name="ddplaunch-watch", daemon=True).start()


def _answer() -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{control.worker_socket(os.getpid())}")
        listener.listen()
        while True:
            with listener.accept()[0] as visitor, contextlib.suppress(OSError):
                if control.own_users_pid(visitor) is not None and visitor.recv(1024):
                    visitor.sendall(wire.encode(protocol.RankStack(0, main_thread_frames())))

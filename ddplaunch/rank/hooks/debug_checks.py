"""Check point-to-point messages and new_group under --debug, which torch itself does not."""

import functools
import inspect
import json
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import ddplaunch
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.threads import in_hidden_thread
from ddplaunch.plan.groups import who_named
from ddplaunch.rank.api import peers, stores
from ddplaunch.rank.hooks import torch_private

_LIBRARIES = tuple(f"{package.__path__[0]}{os.sep}" for package in (torch, ddplaunch))
_SLOWEST_POLL_S = 0.1
_choosing_sender = threading.Lock()
_torch_recv = dist.ProcessGroup.recv
_torch_log_construction = dist.Logger.set_construction_data_and_log


@functools.cache
def install_checks() -> None:
    torch_private.replace_in_distributed("new_group", _checked_new_group(dist.new_group))
    # Patch the class, which send, isend and batch_isend_irecv reach however they were imported.
    kind: Any = dist.ProcessGroup
    kind.recv_anysource = lambda group, tensors, tag: _AnySource(group, tensors, tag)
    kind.send, kind.recv = _checked(kind.send, "sends"), _checked(kind.recv, "expects")
    dist.Logger.set_construction_data_and_log = _log_construction  # type: ignore[assignment,method-assign]


def _log_construction(*arguments: Any) -> None:
    """Log DDP's construction, except under Gloo at the DETAIL level.

    There DDP's logger takes the wrapper that DETAIL adds for Gloo's own group, and dies of SIGSEGV.
    """
    if dist.get_backend() != "gloo" or dist.get_debug_level() != dist.DebugLevel.DETAIL:
        _torch_log_construction(*arguments)


def _callers_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return "an unknown line"


def _checked_new_group(new_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(new_group)

    @functools.wraps(new_group)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if dist.is_initialized() and not given.get("use_local_synchronization"):
            job, ranks = peers.find(), given.get("ranks")
            own = sorted(map(int, range(job.size) if ranks is None else ranks))
            lists = dict(enumerate(map(tuple, job.gather("new_group", own))))
            if len(set(lists.values())) > 1:
                raise LaunchError(
                    f"the lists given to new_group() disagree: {who_named(lists)}. Make every "
                    "group on every rank, in one order, or use ddplaunch.group(ranks)."
                )
        return new_group(*args, **kwargs)

    return checked


class _Side(NamedTuple):
    """One end of a message."""

    verb: str  # sends or expects
    rank: int
    content: str
    line: str

    @classmethod
    def here(cls, verb: str, tensor: torch.Tensor) -> "_Side":
        content = f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
        return cls(verb, dist.get_rank(), content, _callers_line())

    def __str__(self) -> str:
        return f"rank {self.rank} {self.verb} {self.content} at {self.line}"


def _channel_key(group: dist.ProcessGroup, src: int, dst: int, tag: int) -> str:
    """Return the store key for a sequence of messages that arrive in order."""
    return f"lane/{group.group_name}/{src}/{dst}/{tag}"


def _compare(channel: str, own: _Side) -> None:
    """Check that both ends of a message agree, before any data can move.

    Whichever end comes second compares, so neither has to wait.
    """
    store = peers.find().store
    key = f"{channel}/{store.add(f'{channel}/{own.verb}', 1)}"
    first = _Side._make(json.loads(store.compare_set(key, "", json.dumps(own))))
    if first != own:
        store.delete_key(key)
    if first.content != own.content:
        expected, sent = sorted([first, own])
        raise LaunchError(
            f"{sent}, but {expected}. Give both tensors one shape and dtype, or use "
            "ddplaunch.send and ddplaunch.recv, which need no buffer."
        )


def _checked(post: Callable[..., Any], verb: str) -> Callable[..., Any]:
    def checked(group: dist.ProcessGroup, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
        if dist.is_initialized():
            src, dst = (group.rank(), peer) if verb == "sends" else (peer, group.rank())
            # NCCL ignores tags.
            channel = _channel_key(group, src, dst, 0 if tensors[0].is_cuda else tag)
            _compare(channel, _Side.here(verb, tensors[0]))
        return post(group, tensors, peer, tag)

    return checked


class _AnySource:
    """A substitute for the Work of a receive from any rank, while a thread finds a sender.

    Left to choose one itself, Gloo would abort if that message did not fit.
    """

    def __init__(self, group: dist.ProcessGroup, tensors: list[torch.Tensor], tag: int) -> None:
        self._posted: Future[Any] = Future()
        own = _Side.here("expects", tensors[0])
        in_hidden_thread(lambda: self._post(group, tensors, tag, own))

    def __getattr__(self, name: str) -> Any:
        if error := self._posted.exception():
            raise error
        return getattr(self._posted.result(), name)

    def is_completed(self) -> bool:
        return self._posted.done() and bool(self.__getattr__("is_completed")())

    def _post(
        self, group: dist.ProcessGroup, tensors: list[torch.Tensor], tag: int, own: _Side
    ) -> None:
        try:
            store = peers.find().store
            channels = [_channel_key(group, src, group.rank(), tag) for src in range(group.size())]
            start = time.monotonic()
            while (waited_s := time.monotonic() - start) < store.timeout.total_seconds():
                with _choosing_sender:
                    if (src := _waiting_sender(store, channels)) is not None:
                        _compare(channels[src], own)
                        self._posted.set_result(_torch_recv(group, tensors, src, tag))
                        return
                time.sleep(min(waited_s, _SLOWEST_POLL_S))
            raise stores.PeerGone("timed out waiting for a message from any rank")
        except Exception as error:
            self._posted.set_exception(error)


def _waiting_sender(store: dist.Store, channels: list[str]) -> int | None:
    """Return the waiting sender that has been served least, or None."""
    served = sorted(
        (store.add(f"{channel}/expects", 0), src) for src, channel in enumerate(channels)
    )
    return next(
        (src for count, src in served if store.add(f"{channels[src]}/sends", 0) > count), None
    )

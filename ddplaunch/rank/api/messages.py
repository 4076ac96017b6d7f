"""Send values from one rank to another, with no shape or dtype to declare.

A message is an envelope of fixed size, then whatever part of its header did not fit in that, then
its tensors. All of it goes over Gloo, through the CPU's memory.
"""

import base64
import json
import operator
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.base.errors import LaunchError
from ddplaunch.rank.api import peers

_ENVELOPE_TAG, _CONTENT_TAG = 0x64647000, 0x64647001  # far from any that a script would choose
_ENVELOPE_BYTES = 1024
_LABEL = struct.Struct("<QQ")  # the sender, and the length of the header
_HEADER_BYTES = _ENVELOPE_BYTES - _LABEL.size


def send(value: object, dst: int) -> None:
    """Send a tensor, or lists, tuples and dicts of tensors and plain values. Waits for `recv`."""
    transport = _transport("send")
    dst = transport.other_rank("dst", dst)
    tensors: list[torch.Tensor] = []
    outline = _outline(value, tensors)
    kinds = [(str(t.dtype).removeprefix("torch."), t.shape, t.is_cpu) for t in tensors]
    header = json.dumps([outline, kinds], separators=(",", ":")).encode()
    envelope = bytearray(
        _LABEL.pack(transport.job.rank, len(header)) + header[:_HEADER_BYTES].ljust(_HEADER_BYTES)
    )
    contents = (
        [_as_tensor(bytearray(header[_HEADER_BYTES:]))] if len(header) > _HEADER_BYTES else []
    )
    contents += [t.detach().cpu().resolve_conj().resolve_neg().contiguous() for t in tensors]
    with transport.sending[dst]:
        link, peer = transport.call(dst)
        works = [link.send([_as_tensor(envelope)], peer, _ENVELOPE_TAG)]
        works += [link.send([part], peer, _CONTENT_TAG) for part in contents if part.numel()]
        for work in works:
            work.wait()


def recv(src: int | None = None) -> tuple[Any, int]:
    """Return the next value sent by `src`, or by any rank, and the rank that sent it.

    Tensors sent from a GPU arrive on this rank's device.
    """
    transport = _transport("recv")
    if src is not None or transport.job.size == 1:
        src = transport.other_rank("src", src)
    envelope = bytearray(_ENVELOPE_BYTES)
    transport.await_envelope(_as_tensor(envelope), src)
    sender, length = _LABEL.unpack_from(envelope)
    link, peer = transport.link_to(sender)
    rest = bytearray(max(0, length - _HEADER_BYTES))
    if rest:
        link.recv([_as_tensor(rest)], peer, _CONTENT_TAG).wait()
    outline, kinds = json.loads(envelope[_LABEL.size :] + rest)
    tensors = [
        torch.empty(shape, dtype=getattr(torch, name), device="cpu") for name, shape, _ in kinds
    ]
    for work in [link.recv([part], peer, _CONTENT_TAG) for part in tensors if part.numel()]:
        work.wait()
    for index, (_, _, on_cpu) in enumerate(kinds):
        if not on_cpu:
            tensors[index] = tensors[index].to(peers.own_device())
    return _rebuild(outline, tensors), sender


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class _WorldTransport:
    """A transport that sends messages over the world's own Gloo group."""

    def __init__(self, job: peers.Peers) -> None:
        self.job = job
        self.sending: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def other_rank(self, name: str, given: Any) -> int:
        rank, size = self.job.rank, self.job.size
        if size == 1:
            raise LaunchError("there is no other rank. Start more, as with --nproc-per-node 2.")
        number = operator.index(given) if hasattr(given, "__index__") else -1
        if number == rank or not 0 <= number < size:
            raise LaunchError(
                f"rank {rank} gave {name}={given!r}. Name another rank, from 0 to {size - 1}."
            )
        return number

    def link_to(self, rank: int) -> tuple[Any, int]:
        """Return a group that holds `rank`, and its number there."""
        return dist.group.WORLD, rank

    def call(self, dst: int) -> tuple[Any, int]:
        return self.link_to(dst)

    def await_envelope(self, envelope: torch.Tensor, src: int | None) -> None:
        if src is None:
            self.link_to(self.job.rank)[0].recv_anysource([envelope], _ENVELOPE_TAG).wait()
        else:
            link, peer = self.link_to(src)
            link.recv([envelope], peer, _ENVELOPE_TAG).wait()


class _PairTransport(_WorldTransport):
    """A transport that opens a Gloo link for each pair of ranks, for a world without Gloo.

    NCCL has no tags, no CPU tensors and no receive from any rank. Two ranks open their link on
    first use, which needs no other rank's help, and senders queue up in the store.
    """

    def __init__(self, job: peers.Peers) -> None:
        super().__init__(job)
        self._links: dict[int, Any] = {}
        self._passed_over: list[int] = []

    def link_to(self, rank: int) -> tuple[Any, int]:
        pair, store = sorted([self.job.rank, rank]), self.job.store
        if rank not in self._links:
            own_keys = dist.PrefixStore(f"link/{pair[0]}/{pair[1]}", store)
            side = pair.index(self.job.rank)
            self._links[rank] = dist.ProcessGroupGloo(own_keys, side, 2, store.timeout)
        return self._links[rank], pair.index(rank)

    def call(self, dst: int) -> tuple[Any, int]:
        store = self.job.store
        store.set(f"queue/{dst}/{store.add(f'queue/{dst}/joined', 1)}", str(self.job.rank))
        return self.link_to(dst)

    def await_envelope(self, envelope: torch.Tensor, src: int | None) -> None:
        store, queue, waiting = self.job.store, f"queue/{self.job.rank}", self._passed_over
        while not waiting or (src is not None and src not in waiting):
            key = f"{queue}/{store.add(f'{queue}/read', 1)}"
            waiting.append(int(store.get(key)))
            store.delete_key(key)
        sender = waiting.pop(0 if src is None else waiting.index(src))
        super().await_envelope(envelope, sender)


_transports: "weakref.WeakKeyDictionary[Any, _WorldTransport]" = weakref.WeakKeyDictionary()


def _transport(call: str) -> _WorldTransport:
    if not dist.is_initialized() or dist.group.WORLD not in _transports:
        job = peers.in_group(call)
        kind = _WorldTransport if "cpu:gloo" in dist.get_backend_config() else _PairTransport
        _transports.setdefault(dist.group.WORLD, kind(job))
    return _transports[dist.group.WORLD]


_PLAIN = (type(None), bool, int, float, str)


def _outline(value: object, tensors: list[torch.Tensor]) -> Any:
    """Return `value` as JSON data. Append its tensors to `tensors`, and give their positions."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        return [_outline(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _outline(list(value), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [_outline(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if not isinstance(value, torch.Tensor):
        raise LaunchError(
            f"send cannot carry a {type(value).__module__}.{type(value).__qualname__}. Convert it "
            "to a tensor, number, string, bytes or None, or to a list, tuple or dict of those."
        )
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(value):
        raise LaunchError(
            "send cannot carry a sparse, quantized, nested or meta tensor, or one of a subclass. "
            "Send a plain one, as from to_dense(), dequantize() or full_tensor()."
        )
    tensors.append(value)
    return {"tensor": len(tensors) - 1}


def _rebuild(part: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(part, list):
        return [_rebuild(item, tensors) for item in part]
    if not isinstance(part, dict):
        return part
    ((kind, content),) = part.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "bytes":
        return base64.b64decode(content)
    return {"tuple": tuple, "dict": dict}[kind](_rebuild(content, tensors))


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special

"""Exchange messages among four ranks, on a world of the given backend. Each rank prints `ok`."""

import collections
import random
import sys
import threading

import torch
import torch.distributed as dist

from ddplaunch import recv, send

NAMES = "bool uint8 int8 int16 int32 int64 uint16 float8_e5m2 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in [*NAMES.split(), "complex64"]]
PLAIN = [None, True, 0, -(2**70), 1.5, float("inf"), "", "é\0\ud800", b"\xff", "tensor", "x" * 990]


def any_tensor(draw):
    shape = [draw.choice([0, 1, 1, 2, 3, 5, 30]) for _ in range(draw.randrange(4))]
    numbers = torch.rand(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32)))
    tensor = (numbers * 100).to(draw.choice(DTYPES))
    if shape:
        tensor = draw.choice(
            [tensor, tensor.transpose(0, -1), tensor[1::2], tensor.expand(2, *shape)]
        )
    return tensor.conj()


def any_value(draw, depth=0):
    kind = draw.choice(["tensor", "tensor", "plain", *([list, tuple, dict] if depth < 3 else [])])
    if isinstance(kind, str):
        return any_tensor(draw) if kind == "tensor" else draw.choice(PLAIN)
    items = [any_value(draw, depth + 1) for _ in range(draw.randrange(5))]
    return {draw.choice([*PLAIN, (1, 2)]): item for item in items} if kind is dict else kind(items)


def spelt_out(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.tolist()
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [spelt_out(item) for item in items]
    return type(value), value


def random_values_from_many_senders_never_mix(count):
    draws = {sender: random.Random(sender) for sender in (1, 2, 3)}
    if rank:
        for _ in range(count):
            send(any_value(draws[rank]), 0)
        return
    left, draw = dict.fromkeys(draws, count), random.Random(0)
    while senders := [sender for sender in left if left[sender]]:
        asked = draw.choice([None, None, draw.choice(senders)])
        value, sender = recv(asked)
        assert asked in (None, sender)
        assert spelt_out(value) == spelt_out(any_value(draws[sender]))
        left[sender] -= 1


def headers_of_every_length_near_the_envelopes():
    for length in range(990, 1020):
        if rank == 2:
            send("y" * length, 3)
        elif rank == 3:
            assert recv(2) == ("y" * length, 2)


def tokenizer_output_and_parameters_arrive_plain():
    if rank == 3:
        batch = {
            "input_ids": [list(range(5000))],
            "weight": torch.nn.Parameter(torch.ones(1 << 20)),
        }
        send(collections.UserDict(batch), torch.tensor(2))
    elif rank == 2:
        batch, _ = recv(3)
        assert type(batch) is dict and batch["input_ids"] == [list(range(5000))]
        assert batch["weight"].sum() == 1 << 20 and not batch["weight"].requires_grad


def later_messages_leave_earlier_views_alone():
    views = []
    for number in range(12):
        if rank == 3:
            send(torch.full([600 + number, 1000], number, dtype=torch.bfloat16), 2)
        elif rank == 2:
            tensor, _ = recv(3)
            assert tensor.shape == (600 + number, 1000) and (tensor == number).all()
            views += [tensor[-1].detach()] if number < 3 else []
    assert [set(view.tolist()) for view in views] == ([{0}, {1}, {2}] if rank == 2 else [])


def threads_of_one_sender_never_mix():
    def stream(number):
        for _ in range(20):
            send([number, torch.full([number], number), torch.full([number], number)], 0)

    if rank == 1:
        recv(0)
        threads = [threading.Thread(target=stream, args=[number]) for number in (1, 2, 3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    elif rank == 0:
        send("go", 1)
        for _ in range(60):
            (number, *tensors), _ = recv(1)
            assert torch.cat(tensors).tolist() == [number] * 2 * number


for _ in range(2):  # a new world gets new links
    dist.init_process_group(sys.argv[1])
    rank = dist.get_rank()
    random_values_from_many_senders_never_mix(int(sys.argv[2]))
    headers_of_every_length_near_the_envelopes()
    tokenizer_output_and_parameters_arrive_plain()
    later_messages_leave_earlier_views_alone()
    threads_of_one_sender_never_mix()
    dist.destroy_process_group()
print("ok")

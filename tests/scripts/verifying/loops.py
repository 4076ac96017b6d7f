"""Training loops for two ranks, healthy and not. The argument names one. Each of them exits 0."""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(0)
INPUTS = torch.randn(96, 8)
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
mse = nn.functional.mse_loss


def batches(shuffle=True, set_epoch=True, **how):
    sampler = DistributedSampler(DATA, shuffle=shuffle)
    loader = DataLoader(DATA, 4, sampler=sampler, **how)
    for epoch in range(3):
        sampler.set_epoch(epoch * set_epoch)
        yield from loader


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return (DATA[torch.randint(96, (4,), generator=generator)] for _ in range(36))


def adam(parameters=None):
    return torch.optim.AdamW(parameters or net.parameters(), 0.01)


def train(model, optimizer=None, data=None, before_step=lambda step: 0, after_step=lambda step: 0):
    optimizer = optimizer or adam()
    for step, (x, y) in enumerate(data or batches(), 1):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        before_step(step)
        optimizer.step()
        after_step(step)


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def plain():
    train(DDP(net), data=batches(num_workers=1, multiprocessing_context="fork"))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(net))


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(net, init_device_mesh("cpu", (2,)), plan), data=drawn(0))


def tensor_parallel_by_hand():
    torch.manual_seed(RANK)
    net[0].reset_parameters()

    def model(x):
        part = net(x)
        dist.all_reduce(whole := part.detach().clone())
        return part + (whole - part.detach())

    train(model, data=drawn(0))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(RANK)
    part = nn.Linear(8, 8)
    schedule = ScheduleGPipe(PipelineStage(part, RANK, 2, torch.device("cpu")), 2, mse)
    optimizer = adam(part.parameters())
    for x, _ in drawn(0):
        optimizer.zero_grad()
        schedule.step(target=x) if RANK else schedule.step(x)
        optimizer.step()


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    train(DDP(net), ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01))


def averaged_by_hand():
    train(net, before_step=lambda step: average(each.grad for each in net.parameters()))


def weights_averaged_now_and_then():
    train(net, after_step=lambda step: step % 5 or average(net.state_dict().values()))


def accumulation():
    model, optimizer = DDP(net), adam()
    for number, (x, y) in enumerate(batches(), 1):
        with torch.enable_grad() if number % 3 == 0 else model.no_sync():
            mse(model(x), y).backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def two_optimizers():
    critic = nn.Linear(1, 1)
    model, judge, first, second = DDP(net), DDP(critic), adam(), adam(critic.parameters())
    for number, (x, y) in enumerate(batches()):
        second.zero_grad()
        (judge(model(x).detach()) - y).square().mean().backward()
        second.step()
        if number % 7 == 6:
            first.zero_grad()
            judge(model(x)).square().mean().backward()
            first.step()


def frozen_layer_and_batch_norm():
    net[0].requires_grad_(False)
    net.insert(1, nn.BatchNorm1d(16))
    train(DDP(net, broadcast_buffers=False), adam(net[1:].parameters()))


def scaler_that_skips():
    model, optimizer = DDP(net), adam()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(mse(model(x), y) * 8).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**126


def unshuffled_with_validation():
    def validate(step):
        with torch.no_grad():
            generator = torch.Generator().manual_seed(0)
            for x, _ in DataLoader(DATA, 8, shuffle=True, generator=generator):
                net(x)

    train(DDP(net), data=batches(shuffle=False), after_step=validate)


def compiled():
    train(torch.compile(DDP(net), backend="eager", fullgraph=False))


def closure():
    model, optimizer = DDP(net), torch.optim.LBFGS(net.parameters(), 0.1, max_iter=1)

    def loss(x, y):
        optimizer.zero_grad()
        (value := mse(model(x), y)).backward()
        average([value := value.detach()])
        return value

    for batch in batches():
        optimizer.step(lambda batch=batch: loss(*batch))


def bypassed():
    model = DDP(net)
    train(model.module)


def never_wrapped():
    train(net)


def changed_on_one_rank():
    train(DDP(net), after_step=lambda step: RANK and step == 20 and net[2].bias.data.add_(0.01))


def clipped_on_one_rank():
    train(DDP(net), before_step=lambda _: RANK or nn.utils.clip_grad_norm_(net.parameters(), 0.1))


def seeded_apart():
    torch.manual_seed(RANK)
    net[0].reset_parameters()
    averaged_by_hand()


def no_sampler():
    train(DDP(net), data=DataLoader(DATA, 4))


def drawn_alike():
    train(DDP(net), data=drawn(0))


def drawn_alike_under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(net), data=drawn(0))


def no_set_epoch():
    train(DDP(net), data=batches(set_epoch=False))


def seeded_every_epoch():
    def data():
        loader = DataLoader(DATA, 4, shuffle=True)
        for _ in range(3):
            torch.manual_seed(RANK)
            yield from loader

    train(DDP(net), data=data())


def bad_batch():
    data = ((x / ((RANK, n) != (1, 23)), y) for n, (x, y) in enumerate(batches(), 1))
    train(DDP(net), data=data)


def new_head():
    optimizer = adam()
    net[2] = nn.Linear(16, 1)
    train(DDP(net), optimizer)


def never_cleared():
    optimizer = adam()
    optimizer.zero_grad = lambda: None
    train(DDP(net), optimizer)


def cleared_too_late():
    train(DDP(net), before_step=lambda step: net.zero_grad())


globals()[sys.argv[1]]()
tensors = (getattr(each, "_local_tensor", each).detach().numpy() for each in net.parameters())
if RANK == 0:
    print("weights", hashlib.sha256(b"".join(each.tobytes() for each in tensors)).hexdigest())
dist.barrier()

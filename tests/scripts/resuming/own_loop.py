"""A loop of one's own, with accumulation, a scheduler and a validation after each epoch."""

import common
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ddplaunch


class Schedule(torch.optim.lr_scheduler.StepLR):
    def state_dict(self):
        common.reach("save", self.last_epoch)
        return super().state_dict()


def main():
    dist.init_process_group("gloo")
    common.seed()
    model = torch.nn.parallel.DistributedDataParallel(common.network())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = Schedule(optimizer, 3, 0.7)
    data = common.Samples()
    order = {"sampler": DistributedSampler(data)} if common.SIZE > 1 else {"shuffle": True}
    loader = DataLoader(data, common.BATCH, **order, **common.LOADING)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for step in ddplaunch.resumable(loader, "checkpoints", epochs=common.EPOCHS, **state):
        done = (step.number - 1) // common.ACCUMULATION
        common.reach("step", done + 1)
        common.record("batch", step.number, step.batch["index"].tolist())
        common.loss_of(model, step.batch["x"]).backward()
        if step.number % common.ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step.ends_epoch:
            common.reach("validation", done + 1)
            with torch.no_grad():
                batches = DataLoader(common.Samples(1), common.BATCH)
                loss = sum(common.loss_of(model.module, each["x"]) for each in batches)
            common.record("validation", done + 1, loss.item())
    common.finish(model)
    dist.destroy_process_group()


common.run(main)

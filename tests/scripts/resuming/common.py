"""What the three training scripts share: their data, their model, and the test's interruptions.

`plan.json` lists interruptions as [place, step, how]. The last rank carries out each one once.
"""

import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy
import torch

from ddplaunch.rank.hooks import signal_handlers

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PLAN = json.loads(Path("plan.json").read_text()) if Path("plan.json").exists() else []
WORKERS = int(os.environ.get("WORKERS", 0))
LOADING = {"num_workers": WORKERS, "persistent_workers": "PERSISTENT" in os.environ}
EPOCHS, BATCHES, BATCH, ACCUMULATION = 3, 8, 2, 2  # An epoch has 4 steps of the optimizer.


def seed():
    random.seed(RANK)
    numpy.random.seed(RANK)
    torch.manual_seed(RANK)


class Samples(torch.utils.data.Dataset):
    """Each sample has noise from all three generators, as augmentation adds it."""

    def __init__(self, batches=BATCHES):
        self.length = batches * BATCH * SIZE
        # The generators of a validation's persistent workers are not restored.
        self.has_noise = batches == BATCHES or not LOADING["persistent_workers"]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + float(numpy.random.rand())
        return {"index": index, "x": noise * self.has_noise + index / self.length}


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 300), torch.nn.Dropout(0.3), torch.nn.Linear(300, 1)
        return torch.nn.Sequential(*layers)


def loss_of(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def record(*words):
    with open(f"ledger-{RANK}", "a") as ledger:
        print(*words, file=ledger)


def reach(place, step):
    if signal_handlers.stop_requested:  # A save may be due first, so give the next round time too.
        time.sleep(1)
        if place != "save":
            return
    for number, (where, when, how) in enumerate(PLAN):
        done = Path(f"interrupted-{number}")
        if (where, when, RANK) != (place, step, SIZE - 1) or done.exists():
            continue
        done.touch()
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "warn":
            os.kill(os.getpid(), signal.SIGUSR1)
        while not signal_handlers.stop_requested:  # A node that is to be lost waits here.
            time.sleep(0.05)
        time.sleep(1)  # The ranks agree on where to stop.
        return


def finish(model):
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    if RANK == 0:
        print("weights", hashlib.sha256(weights).hexdigest())


def run(main):
    """Outside Slurm, turn the exit for a requeue into a failure, which a restart follows."""
    try:
        main()
    except SystemExit:
        if "SLURM_JOB_ID" in os.environ:
            raise
        os._exit(3)

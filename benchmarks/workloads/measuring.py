"""What workloads do after their step, in order to be measured."""

import os
import signal
import sys
import time

import torch.distributed as dist


def after_step():
    """Print the time. With `hold`, wait to be measured. With `die`, lose rank 1 once."""
    print(f"stepped {time.time()}\n", end="", flush=True)
    if "hold" in sys.argv:
        print("holding", flush=True)
        time.sleep(600)
    if "die" in sys.argv:
        dist.barrier()
        die_once()


def die_once():
    """Rank 1 is killed in the first attempt. Prints when, and when the next has come this far."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if dist.get_rank() == 1:
            print(f"died {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    elif dist.get_rank() == 0:
        print(f"recovered {time.time()}", flush=True)
    dist.barrier()

"""What the frameworks' workloads do after their step, if the command line asks for it."""

import os
import signal
import sys
import time

import torch.distributed as dist


def after_step():
    """With `hold`, wait to be measured. With `die`, lose rank 1 in the first attempt."""
    if "hold" in sys.argv:
        print("holding", flush=True)
        time.sleep(600)
    if "die" not in sys.argv:
        return
    dist.barrier()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if dist.get_rank() == 1:
            print(f"died {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    elif dist.get_rank() == 0:
        print(f"recovered {time.time()}", flush=True)
    dist.barrier()

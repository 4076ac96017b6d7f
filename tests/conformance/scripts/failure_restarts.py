"""After a failure, each rank starts again from the top and sees the count of restarts."""

import os
import time

rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "0":
    if rank == "0":
        print("the first attempt fails\n", end="")
        raise RuntimeError("a passing fault")
    time.sleep(600)
print(f"rank {rank} in attempt {attempt} of {os.environ['TORCHELASTIC_MAX_RESTARTS']}\n", end="")

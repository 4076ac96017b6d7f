"""An error in a main function with @record fails the job and keeps earlier output."""

import os

from torch.distributed.elastic.multiprocessing.errors import record


@record
def main():
    if os.environ["RANK"] == "1":
        print("step 1\n", end="")
        raise RuntimeError("the loss diverged")


if __name__ == "__main__":
    main()

"""Use each GPU that the arguments name. If one is broken or missing, say so and exit with 3."""

import os
import re
import sys

from ddplaunch.base.own_path import drop_working_directory
from ddplaunch.detect.machine import gpu_name
from ddplaunch.detect.torch_facts import GPU_FAULT, GPU_MISSING


def main() -> None:
    drop_working_directory()
    import torch

    for index in map(int, sys.argv[1:]):
        try:
            torch.ones(1024, device=f"cuda:{index}").sum().item()
        except RuntimeError as error:
            # Any other error, such as that of a wrong build, would stop every node alike.
            if found := re.search(f"{GPU_FAULT}|{GPU_MISSING}", str(error)):
                print(f"it could not use GPU {gpu_name(os.environ, index)}: {found[0].strip()}")
                sys.exit(3)


if __name__ == "__main__":
    main()

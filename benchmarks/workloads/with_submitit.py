"""all_reduce.py for a bare srun, with submitit's helper to set the variables."""

import runpy
from pathlib import Path

import submitit.helpers

submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
runpy.run_path(str(Path(__file__).with_name("all_reduce.py")))

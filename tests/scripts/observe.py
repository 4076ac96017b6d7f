"""Record what a rank can observe of the way it was started."""

import gc
import json
import os
import random
import resource
import signal
import sys

import numpy
import psutil
import torch
import torch.distributed as dist

sockets = len(psutil.Process().net_connections("all"))
dist.init_process_group("gloo")
torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # loads dynamo, and with it numpy.random
signals = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGCHLD", "SIGPIPE"]
by_launch = ("_ADDR", "_PORT", "_RUN_ID", "_ERROR_FILE", "_USE_AGENT_STORE")
prefixes = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL")
same = {
    "name": __name__,
    "file": __file__,
    "globals": sorted(name for name in globals() if name.startswith("__") and "annot" not in name),
    "argv": sys.argv,
    "path": sys.path[0],
    "other_paths": [path for path in sys.path[1:] if not path.startswith("/tmp/tmp")],
    "threads": torch.get_num_threads(),
    "handlers": [str(signal.getsignal(getattr(signal, name))) for name in signals],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "wakeup": signal.set_wakeup_fd(-1),
    "sockets": sockets,
    "gc": gc.isenabled(),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    "unbuffered": sys.stdout.write_through,
    "env": {k: k.endswith(by_launch) or v for k, v in os.environ.items() if k.startswith(prefixes)},
}
own = [torch.rand(1).item(), numpy.random.rand(), random.random()]
with open(f"observed-{dist.get_rank()}.json", "w") as file:
    json.dump({"same": same, "own": own}, file)
dist.barrier()
dist.destroy_process_group()

"""A DDP loop that resumes, logs its steps, and crashes or hangs a rank when a file says so."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LIMIT_S, COMPUTE_S, SAVE_EVERY = 5, 0.1, 10

dist.init_process_group("gloo")
rank, hosts = dist.get_rank(), [None] * dist.get_world_size()
dist.all_gather_object(hosts, os.uname().nodename)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer, step = torch.optim.SGD(model.parameters(), 0.01), 0
if os.path.exists("state.pt"):
    state = torch.load("state.pt")
    model.load_state_dict(state["model"])
    step = state["step"]
dist.barrier()
if "--collective-limit" in sys.argv:  # only now, since the ranks' imports end far apart
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=LIMIT_S))
monitor = None
if "--heartbeats" in sys.argv:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()

start = os.urandom(4).hex()
while True:
    if monitor:
        monitor.send_heartbeat()
    for fault in Path().glob(f"*-on-{hosts[rank]}"):
        fault.unlink()
        if fault.name.startswith("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1e6)
    time.sleep(COMPUTE_S)
    optimizer.zero_grad()
    model(torch.ones(8, 64)).mean().backward()
    optimizer.step()
    step += 1
    if rank == 0:
        with open("steps", "a") as log:
            print(json.dumps([time.time(), step, start, hosts]), file=log)
        if step % SAVE_EVERY == 0:
            torch.save({"model": model.state_dict(), "step": step}, "draft.pt")
            os.replace("draft.pt", "state.pt")

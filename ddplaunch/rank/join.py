"""Find this process's rank when it has no agent: under torchrun, bare srun, or plain python."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ddplaunch.detect.machine import read_machine
from ddplaunch.errors import LaunchError, say
from ddplaunch.options import Options, read_options
from ddplaunch.plan.devices import LocalRanks, plan_devices
from ddplaunch.plan.environment import DEBUG_VARIABLES
from ddplaunch.plan.rank_config import (
    CONFIG_VARIABLE,
    Assignment,
    RankConfig,
    assignment_as_given,
    plan_configs,
    rank_variables,
)
from ddplaunch.plan.shape import Launch, plan_launch
from ddplaunch.rank.stores import host_store
from ddplaunch.rendezvous.facts import describe_member
from ddplaunch.rendezvous.join import attend
from ddplaunch.rendezvous.link import in_background
from ddplaunch.schedulers.slurm.env import read_components


class Joined(NamedTuple):
    config: RankConfig
    hosted: torch.distributed.TCPStore | None = None
    links: Sequence[socket.socket] = ()  # each closes when the process at its other end is gone

    def outlast_peers(self) -> None:
        """The rank that hosts the store must go last, unless it has failed."""
        if self.hosted and not hasattr(sys, "last_value"):
            for link in self.links:
                with contextlib.suppress(OSError):
                    link.setblocking(True)
                    link.recv(1)


def join(env: Mapping[str, str], flags: Mapping[str, str]) -> Joined:
    options = read_options(flags, env)
    launch = plan_launch(options, env, as_rank=True)
    machine = read_machine(env)
    try:
        local = plan_devices(launch, options, machine)
    except LaunchError as error:
        if launch.size > 1 and launch.shape != "given":
            with contextlib.suppress(LaunchError):  # so that the others need not wait for us
                asyncio.run(_attend(launch, options, env, machine.host, str(error)))
        raise
    listener: socket.socket | None = None
    links: list[socket.socket] = []
    if launch.shape == "given":
        assignment = assignment_as_given(launch, local, options, env.get("GLOO_SOCKET_IFNAME"))
    else:
        _warn_if_alone_in_job(launch, env)
        # In a thread, since a notebook's own event loop is running in this one.
        attending = _attend(launch, options, env, machine.host, local)
        assignment, listener, links = in_background(lambda: asyncio.run(attending)).result()
    attempt = launch.given.restart_count if launch.given else 0
    (config,) = plan_configs(assignment, local, options, attempt)
    if launch.shape != "given":
        _export(config, local, assignment, options, env)
        if listener and launch.size > 1 and not options.quiet:
            say(assignment.summary(on_gpus=config.gpu is not None))
    if options.debug:
        os.environ.update({name: env.get(name, value) for name, value in DEBUG_VARIABLES.items()})
        torch.distributed.set_debug_level_from_env()
    return Joined(config, host_store(listener) if listener else None, links)


async def _attend(
    launch: Launch, options: Options, env: Mapping[str, str], host: str, local: LocalRanks | str
) -> tuple[Assignment, socket.socket | None, list[socket.socket]]:
    me = describe_member(launch, options, env, host, local)
    assignment, own_link, lead = await attend(launch, options, env, me, say)
    peers = [peer.link for peer in lead.peers] if lead else []
    kept = [link.socket.dup() for link in (peers[1:] if lead else [own_link])]
    for link in (own_link, *peers):
        link.close()
    return assignment, lead.store_socket if lead else None, kept


def _warn_if_alone_in_job(launch: Launch, env: Mapping[str, str]) -> None:
    if launch.shape == "local" and launch.job and not launch.job.terminal_nodes:
        with contextlib.suppress(LaunchError):
            parts = read_components(launch.job, env)
            if (tasks := sum(sum(part.tasks_per_node) or part.nodes for part in parts)) > 1:
                say(
                    f"warning: job {launch.job.id} has room for {tasks} tasks, but this process "
                    "runs alone. Start it with `ddplaunch train.py` or `srun python train.py`."
                )


def _export(
    config: RankConfig,
    local: LocalRanks,
    assignment: Assignment,
    options: Options,
    env: Mapping[str, str],
) -> None:
    variables = rank_variables(config, local.devices[0], assignment, options, env)
    if config.world_size == 1:
        # A launch started from here later, as from a notebook, must not take this for its own.
        kept = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        variables = {name: variables[name] for name in kept}
    else:
        variables[CONFIG_VARIABLE] = json.dumps(config)
    os.environ.update(variables)
    if config.world_size > 1 and "OMP_NUM_THREADS" not in env:
        os.environ["OMP_NUM_THREADS"] = str(local.threads)
        torch.set_num_threads(local.threads)

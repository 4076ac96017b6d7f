"""Find this process's rank when it has no agent: under torchrun, bare srun, or plain python."""

import asyncio
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ddplaunch import schedulers
from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.options import read_options
from ddplaunch.base.threads import in_background
from ddplaunch.comms import protocol
from ddplaunch.comms.rendezvous.join import attend
from ddplaunch.comms.rendezvous.member import describe_member, receive
from ddplaunch.plan.assign import Assignment, assign, start_line
from ddplaunch.plan.prepare import DEBUG_VARIABLES, RUN_ID_VARIABLE, Setup, prepare
from ddplaunch.plan.rank_config import (
    CONFIG_VARIABLE,
    RankConfig,
    assignment_as_given,
    given_run_id,
    plan_configs,
    rank_variables,
)
from ddplaunch.plan.shape import plan_launch
from ddplaunch.rank.api.devices import bind_to_cpus
from ddplaunch.rank.api.stores import connect_store, host_store
from ddplaunch.rank.hooks import torch_private


class Joined(NamedTuple):
    """The configuration, store and connections of a rank that joined without an agent."""

    config: RankConfig
    hosted: torch.distributed.TCPStore | None = None
    links: Sequence[socket.socket] = ()  # each closes when the process at its other end is gone

    def outlast_peers(self) -> None:
        """Wait for the other ranks to leave, if this one hosts the store and has not failed."""
        if self.hosted and not hasattr(sys, "last_value"):
            for link in self.links:
                with ignoring(OSError):
                    link.setblocking(True)
                    link.recv(1)


def join(env: Mapping[str, str], flags: Mapping[str, str]) -> Joined:
    has_group = torch.distributed.is_initialized()
    if has_group and str(torch_private.default_store_port()) == env.get("MASTER_PORT"):
        env = {**env, "TORCHELASTIC_USE_AGENT_STORE": "True"}  # The script hosts a store there.
    options = read_options(flags, env)
    launch = plan_launch(options, env, schedulers.detect(env), as_rank=True)
    setup = prepare(launch, options, env)
    joined = _as_given(setup.checked()) if launch.shape == "given" else _meet(setup)
    bind_to_cpus(setup.local.devices[0].cpus)
    if options.logging.debug:
        os.environ.update({name: env.get(name, value) for name, value in DEBUG_VARIABLES.items()})
        torch.distributed.set_debug_level_from_env()
    return joined


def _as_given(setup: Setup) -> Joined:
    assert setup.launch.given
    assignment = assignment_as_given(setup, given_run_id(setup.launch) or "")
    (config,) = plan_configs(setup, assignment, setup.launch.given.restart_count)
    if not config.run_id:  # torchrun keeps its store across restarts.
        agreed = connect_store(config).compare_set("ddplaunch/run_id", "", os.urandom(6).hex())
        config = config._replace(run_id=agreed.decode())
    os.environ[RUN_ID_VARIABLE] = config.run_id
    return Joined(config)


def _meet(setup: Setup) -> Joined:
    launch = setup.launch
    # Use another thread, since a notebook's own event loop is running in this one.
    if setup.problem and launch.size > 1:
        with ignoring(LaunchError):  # Attend anyway, so that the others need not wait for us.
            in_background(lambda: asyncio.run(_attend(setup))).result()
    setup.checked()
    if launch.shape == "local" and (idle := launch.allocation.idle_tasks_warning()):
        say(f"warning: {idle}")
    assignment, listener, links = in_background(lambda: asyncio.run(_attend(setup))).result()
    (config,) = plan_configs(setup, assignment, launch.given.restart_count if launch.given else 0)
    _export(setup, config, assignment)
    return Joined(config, host_store(listener) if listener else None, links)


async def _attend(setup: Setup) -> tuple[Assignment, socket.socket | None, list[socket.socket]]:
    """Attend the rendezvous. Return the assignment, any store's listener, and links to keep."""
    own_link, _, gathered = await attend(setup, describe_member(setup), say)
    links = [gathered.links[member.token] for member in gathered.members] if gathered else []
    kept = [link.socket.dup() for link in (links[1:] if gathered else [own_link])]
    if gathered:
        for link, assignment in zip(links, assign(gathered.members, gathered.site), strict=True):
            link.send(protocol.Start(0, assignment))
            await link.flush()
    start = await receive(own_link)
    assert isinstance(start, protocol.Start)
    if gathered and setup.launch.size > 1 and not setup.options.logging.quiet:
        say(start_line(setup, start.assignment, gathered.members))
    for link in (own_link, *links):
        link.close()
    return (
        start.assignment,
        gathered.store if gathered else None,
        kept,
    )


def _export(setup: Setup, config: RankConfig, assignment: Assignment) -> None:
    local = setup.local
    variables = rank_variables(setup, config, local.devices[0], assignment)
    if config.world_size == 1:
        # A launch started from here later, as from a notebook, must not take this for its own.
        kept = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", RUN_ID_VARIABLE)
        narrowed = (local.devices[0].narrowed or ())[:1]
        variables = {name: variables[name] for name in (*kept, *narrowed)}
    else:
        variables[CONFIG_VARIABLE] = wire.encode(config).decode().rstrip()
    os.environ.update(variables)
    if config.world_size > 1 and "OMP_NUM_THREADS" not in setup.env:
        os.environ["OMP_NUM_THREADS"] = str(local.threads)
        torch.set_num_threads(local.threads)

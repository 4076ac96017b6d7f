"""This module runs on each host under ssh. It starts the agent, and cleans up after the launch."""

from ddplaunch.base.own_path import drop_working_directory

if __name__ == "__main__":
    drop_working_directory()

import os
import queue
import random
import signal
import subprocess
import sys
import time

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import OUTER_VARIABLE, adopt_orphans, end_descendants, exit_status
from ddplaunch.base.threads import in_background
from ddplaunch.comms import control
from ddplaunch.comms.rendezvous.sockets import listen
from ddplaunch.detect.interfaces import read_interfaces
from ddplaunch.launch.ssh_orders import (
    BEAT_MARK,
    BEAT_S,
    MIN_SILENCE_S,
    READY_MARK,
    Beat,
    HostReady,
    Prepare,
    SshPlan,
    StartAgent,
)
from ddplaunch.launch.starters import agent_command
from ddplaunch.plan.network import is_routable

_REPORT_S = 5  # beyond --shutdown-timeout


def _get_ready(order: Prepare) -> HostReady:
    try:
        os.chdir(order.folder)
    except OSError as error:
        why = f"{order.folder} cannot be entered ({error.strerror})"
        return HostReady("", (), f"{why}. Start from a folder that every host has.")
    start, stop = order.plan.ports
    ports = range(start, stop)
    if not (listener := listen("", random.sample(ports, min(len(ports), 100)))):
        return HostReady("", (), "no port is free. Give a wider --port-range.")
    with listener:
        port = listener.getsockname()[1]
    addresses = [each.address for each in read_interfaces() if is_routable(each.address)]
    # The name that ssh was given may be an alias, which no other host knows.
    reached_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    host = next((each for each in reached_at if each in addresses), os.uname().nodename)
    return HostReady(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", addresses)


def _supervise(plan: SshPlan, start: StartAgent) -> int:
    adopt_orphans()
    command, env = agent_command(plan.run_in, start.arguments), {**os.environ, **start.env}
    try:
        agent = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        host = os.uname().nodename
        sys.exit(f"ddplaunch: error: {host} cannot run {command[0]}: {error.strerror}. Install it.")
    # None means that the agent or the launch has ended.
    news: queue.SimpleQueue[Beat | None] = queue.SimpleQueue()

    def tell_agent(number: int) -> None:
        if not control.signal_agent("", env[OUTER_VARIABLE], number):
            agent.send_signal(number)

    def listen_to_launch() -> None:
        for line in sys.stdin.buffer:
            news.put(wire.decode(line))

    def show_presence() -> None:
        while os.write(1, BEAT_MARK):
            time.sleep(BEAT_S)

    in_background(show_presence)
    for work in (agent.wait, listen_to_launch):
        in_background(work).add_done_callback(lambda _: news.put(None))
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: news.put(None))
    with ignoring(queue.Empty):
        while beat := news.get(timeout=max(plan.recovery.node_timeout, MIN_SILENCE_S)):
            if beat.signal:
                tell_agent(beat.signal)
    if agent.returncode is None:
        tell_agent(signal.SIGHUP)
    with ignoring(subprocess.TimeoutExpired):
        agent.wait(plan.recovery.shutdown_timeout + _REPORT_S)
    end_descendants(os.getpid())
    return exit_status(agent.wait())


def main() -> int:
    order: Prepare = wire.decode(sys.stdin.buffer.readline())
    os.write(1, READY_MARK + wire.encode(_get_ready(order)))
    line = sys.stdin.buffer.readline()
    return _supervise(order.plan, wire.decode(line)) if line else 1


if __name__ == "__main__":
    os._exit(main())  # A thread is still reading.

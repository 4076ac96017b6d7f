"""This module runs a packed sweep's tasks in one slot, each under an agent of its own.

A slot is a process with no event loop and no threads, so that it can fork those agents safely.
"""

import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from ddplaunch.agent.main import run_agent
from ddplaunch.agent.node_plan import NodePlan, Preloader
from ddplaunch.base import processes, wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.base.options import Network
from ddplaunch.comms.protocol import RunTask, TaskEnded
from ddplaunch.lead.task_ledger import Ledger
from ddplaunch.plan.shape import Launch
from ddplaunch.report.result import Failure, Observer, RunResult
from ddplaunch.schedulers.packed import PackedTask

_OF_THE_OUTER = (processes.OUTER_VARIABLE, processes.FRAMES_VARIABLE, processes.TERMINAL_VARIABLE)


def _fork(work: Callable[[], None]) -> int:
    def in_child() -> NoReturn:
        try:
            processes.die_with_parent()
            os.setsid()  # Signals from the terminal come through the lead.
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)

    return os.fork() or in_child()


class Slot:
    """For each order on `channel`, a slot answers with its agent's pid, and then with its end."""

    def __init__(self, plan: NodePlan, preloader: Preloader, observer: Observer) -> None:
        self._plan, self._preloader, self._observer = plan, preloader, observer
        self.channel, theirs = socket.socketpair()
        self.pid = _fork(lambda: self._serve(theirs))
        theirs.close()

    def _serve(self, channel: socket.socket) -> None:
        for line in channel.makefile("rb"):
            channel.sendall(wire.encode(self._watch(wire.decode(line), channel)))

    def _watch(self, order: RunTask, channel: socket.socket) -> TaskEnded:
        who, (reader, writer) = order.identity, os.pipe()
        log = os.path.join(order.folder, f"{who.number}.out")
        observer = self._observer.of_task(who.number, who.starts, who.key, log)

        def run() -> None:
            os.write(
                writer, wire.encode(_conclude(order, self._run(order, log, observer), observer))
            )

        pid = _fork(run)
        os.close(writer)
        channel.sendall(wire.encode(pid))
        with open(reader, "rb") as pipe:
            answer = pipe.readline()
        status = processes.exit_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        with ignoring(ValueError):
            end: TaskEnded = wire.decode(answer)
            return end
        summary = f"its agent on {who.host} ended with status {status}"
        result = RunResult.of_failure(Failure("helper", status or 1, [], [], summary))
        return _conclude(order, result, observer)

    def _run(self, order: RunTask, log: str, observer: Observer) -> RunResult:
        who, plan = order.identity, self._plan_of(order)
        try:
            Ledger(order.folder, who.key).note(who.number, who.starts, None)
            with open(log, "ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        except OSError as error:
            return RunResult(1, error=f"cannot write {log}: {error.strerror}. Change --log-dir.")
        result = run_agent(plan, self._preloader.copy() or plan.start_preloader(), observer)
        # A script that answers a warning may have requeued the job by itself, and left with 0.
        if result.warned and not (result.status or result.requeue):
            is_ending = plan.setup.launch.allocation.job.kill_wait_s() is not None
            return result._replace(terminated=result.terminated or is_ending)
        return result

    def _plan_of(self, order: RunTask) -> NodePlan:
        setup, number = self._plan.setup, order.identity.number
        options, outer, size = setup.options, setup.launch.allocation, setup.options.placement.pack
        causes = {"hang", "time-limit"} if outer.job_id else {"hang"}
        options = options._replace(
            network=Network(port_range=options.network.port_range),
            recovery=options.recovery._replace(
                requeue_on=sorted(causes.intersection(options.recovery.requeue_on)),
                outlives_nodes=setup.launch.size > 1,
            ),
            logging=options.logging._replace(
                log_dir=options.logging.log_dir and os.path.join(order.folder, str(number))
            ),
            idle=(),
        )
        devices = setup.local.devices[order.slot * size :][:size]
        setup = setup._replace(
            launch=Launch("local", "--pack", PackedTask(outer, order.identity)),
            options=options,
            env={name: text for name, text in setup.env.items() if name not in _OF_THE_OUTER},
            local=setup.local._replace(devices=devices, warning=None),
        )
        return NodePlan(
            setup, self._plan.entry._replace(arguments=order.arguments), self._plan.start
        )


def _conclude(order: RunTask, result: RunResult, observer: Observer) -> TaskEnded:
    """Decide whether the task has ended for good, and note that."""
    who, failure = order.identity, result.failure
    summary = result.error or (failure.summary if failure else "")
    end = TaskEnded(order.slot, "ended", result.status, summary, result.progressed)
    if result.requeue:
        end = end._replace(how="requeued")
    elif failure and failure.kind == "device":
        end, result = end._replace(how="bad slot"), result._replace(requeue=True)
    elif result.terminated or (failure and failure.kind == "stopped"):
        end, result = end._replace(how="stopped"), result._replace(terminated=True)
    else:
        try:
            Ledger(order.folder, who.key).note(who.number, who.starts, end)
        except OSError as error:
            say(f"warning: a requeue would run this task again: {order.folder}: {error.strerror}")
    observer.ended(result)
    observer.close(result)
    return end

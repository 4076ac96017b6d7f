"""The lead's state machine through seeded orders of events, and the rule for what comes next."""

import re
import signal
from collections import Counter

import pytest
from support.simulation import Simulation

from ddplaunch.base.options import Recovery
from ddplaunch.comms import protocol
from ddplaunch.lead.events import Tick
from ddplaunch.lead.membership import Membership
from ddplaunch.lead.run import Run, next_step
from ddplaunch.plan.assign import Site
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import InterfaceSettings
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.report.text import describe_run
from ddplaunch.schedulers.interface import Advice

pytestmark = pytest.mark.unit

ORDERS_PER_BATCH = 1000


def check(seed):
    simulation = Simulation(seed, late_messages=True)
    result = simulation.play()
    last = len(result.attempts) - 1
    all_returned = simulation.returned[last] == simulation.world
    assert last <= simulation.recovery.max_restarts
    assert (result.status == 0) == (result.failure is None)
    assert result.status != 0 or all_returned
    if not (simulation.lost or simulation.stopped_by_signal or last in simulation.troubled):
        assert result.status == 0
    assert not result.requeue or last in simulation.asked_requeue
    assert result.requeue or result.status != 0 or last not in simulation.asked_requeue
    assert all(attempt.failure for attempt in result.attempts[:-1])
    for number, attempt in enumerate(result.attempts):
        assert set(re.findall(r"attempt(\d)", str(attempt))) <= {str(number)}
    if result.status and not result.requeue:
        assert describe_run(result, Advice()).splitlines()[-1].startswith("ddplaunch: failed: ")
    undisturbed = Simulation(seed, late_messages=False)
    assert (undisturbed.play(), undisturbed.effects) == (result, simulation.effects)
    return "requeue" if result.requeue else result.failure and result.failure.kind, last > 0


@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 10))]
)
def test_every_order_of_events_ends_with_a_true_status_and_nothing_crosses_attempts(batch):
    endings = Counter()
    for seed in range(batch * ORDERS_PER_BATCH, (batch + 1) * ORDERS_PER_BATCH):
        try:
            endings[check(seed)] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    kinds = [None, "requeue", "error", "signal", "lost node", "helper", "stopped", "early exit"]
    assert all(endings[kind, restarted] for kind in kinds for restarted in (False, True)), endings


@pytest.mark.parametrize(
    ("failure", "wants_requeue", "signals", "nodes_ready", "restarts_left", "step"),
    [
        (None, False, [], True, 1, "finish"),
        (None, True, [signal.SIGTERM], True, 0, "requeue"),
        ("error", False, [], True, 1, "restart"),
        ("error", False, [], True, 0, "finish"),
        ("error", True, [], True, 1, "restart"),
        ("signal", True, [signal.SIGTERM], True, 1, "finish"),
        ("error", False, [], False, 1, "finish"),
        ("refused", False, [], True, 1, "finish"),
        ("helper", False, [], True, 1, "restart"),
        ("early exit", True, [], True, 1, "requeue"),
        ("stopped", True, [signal.SIGTERM], True, 1, "requeue"),
        ("stopped", True, [signal.SIGINT], True, 1, "finish"),
    ],
)
def test_what_comes_next(failure, wants_requeue, signals, nodes_ready, restarts_left, step):
    facts = RequeueFacts((), failure, wants_requeue, signals)
    assert next_step(facts, nodes_ready, restarts_left) == step


@pytest.mark.parametrize(
    ("failure", "restarts_left", "step"),
    [("hang", 1, "restart"), ("hang", 0, "requeue"), ("error", 0, "finish")],
)
def test_hang_is_requeued_once_the_restarts_are_used_up(failure, restarts_left, step):
    assert next_step(RequeueFacts(["hang"], failure), True, restarts_left) == step


@pytest.mark.parametrize(
    ("event", "at", "kind"),
    [(Tick(), 32, "helper"), (protocol.Signalled(signal.SIGTERM), 3, "stopped")],
)
def test_restart_that_waits_for_the_old_store_ends_by_its_deadline_or_a_signal(event, at, kind):
    site = Site("run", "launch", "", 0, {"a": InterfaceSettings("lo", {})})
    run = Run(
        Membership([Member("a", "a", "a", 1, [None])], None), site, Recovery(max_restarts=1), 0, 0
    )
    run.handle(protocol.RankEnded(0, protocol.RankExit(0, "error", 1)), 1, "a")
    run.handle(protocol.Done(0), 2, "a")
    assert (run.attempt.number, run.deadline, run.result) == (1, 32, None)
    run.handle(event, at, "a")
    assert run.result.failure.kind == kind


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        (RequeueFacts(signals=[signal.SIGTERM], ending="owed"), "owed"),
        (RequeueFacts(signals=[signal.SIGTERM], ending="out of time"), None),
        (
            RequeueFacts(["time-limit"], signals=[signal.SIGTERM], ending="out of time"),
            "time-limit",
        ),
        (RequeueFacts(["time-limit"], signals=[signal.SIGTERM]), None),
        (RequeueFacts(["lost-node"], "lost node"), "lost-node"),
        (RequeueFacts(["lost-node"], "lost node", signals=[signal.SIGINT]), None),
        (RequeueFacts(["hang"], "lost node"), None),
        (RequeueFacts(abandoned=True), "abandoned"),
        (RequeueFacts(failure="error", asked=True), None),
    ],
)
def test_why_a_job_is_requeued(facts, reason):
    assert decide(facts) == reason


@pytest.mark.parametrize(("third_answers", "blamed"), [(True, "b"), (False, "a")])
def test_lead_that_hears_from_no_other_node_blames_itself(third_answers, blamed):
    members = [Member(host, host, host, 3, [None]) for host in "abc"]
    site = Site("run", "launch", "", 0, dict.fromkeys("abc", InterfaceSettings("lo", {})))
    run = Run(Membership(members, None), site, Recovery(), 0, 0)
    run.handle(protocol.Lost(silent=True), 40, "b")
    run.handle(protocol.Done(0), 41, "a")
    run.handle(protocol.Done(0) if third_answers else protocol.Lost(silent=True), 41, "c")
    while not run.result:
        run.handle(Tick(), run.deadline)
    assert run.result.failure.hosts == [blamed]

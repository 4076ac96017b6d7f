"""Made-up agents around the lead's real state machine, on a made-up clock.

A seed fixes each rank's fate, the signals, the losses and every message's delay. A link keeps its
messages in order, as TCP does. The simulation keeps its own account of what really happened.
"""

import heapq
import itertools
import math
import random
import signal
from collections import defaultdict

from ddplaunch.base.options import Recovery
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.lead import events
from ddplaunch.lead.attempt_state import Phase
from ddplaunch.lead.membership import Membership
from ddplaunch.lead.run import Run
from ddplaunch.plan.assign import Site
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import InterfaceSettings
from ddplaunch.report.result import CutOff

FATES = ["returned"] * 12 + ["requeue"] * 2 + ["error"] * 3
FATES += ["communication", "exit", "signal", "refused", "dies in teardown"]
SIGNALS = [signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
DELAYS_S = [0, 0, 0.001, 0.1, 0.4, 3]
MAX_STEPS = 5000


class Simulation:
    def __init__(self, seed, late_messages):
        self.dice, self.late_dice = random.Random(seed), late_messages and random.Random(~seed)
        dice, size = self.dice, self.dice.randint(1, 4)
        self.nodes = [f"n{number}" for number in range(size)]
        members = [
            Member(node, node, node, size, [None] * dice.randint(1, 2), node_rank=number)
            for number, node in enumerate(self.nodes)
        ]
        self.world = set(range(sum(len(member.gpus) for member in members)))
        shutdown_s, grace_s = dice.choice([1, 30]), dice.choice([30, 600])
        self.recovery = Recovery(
            shutdown_timeout=shutdown_s,
            max_restarts=dice.randint(0, 3),
            stall_timeout=dice.choice([None, None, 20]),
        )
        site = Site("run", "launch", "", 0, dict.fromkeys(self.nodes, InterfaceSettings("lo", {})))
        self.now, self.effects, self.stopped_by_signal = 0.0, [], False
        self.lost = set()
        # By attempt, what really happened.
        self.returned, self.troubled = defaultdict(set), set()
        self.asked_requeue, self.started = set(), set()
        self._agenda, self._order, self._link_free_at = [], itertools.count(), defaultdict(float)
        self._attempt_on, self._alive, self._done = {}, {}, set()
        self.run = Run(Membership(members, None), site, self.recovery, self.now, 0, grace_s)
        for _ in range(dice.choice([0, 0, 0, 1, 1, 3])):
            self._after(dice.uniform(0, 30), self._signal, dice.choice(self.nodes))
        for node in self.nodes[1:]:
            if dice.random() < 0.1:
                self._after(dice.uniform(0, 30), self._lose, node)
        if dice.random() < 0.2:
            self._after(dice.uniform(0, 30), self._handle, events.StacksWanted(0))

    def play(self):
        self._carry_out()
        for _ in range(MAX_STEPS):
            if self.run.result:
                return self.run.result
            phase = self.run.attempt.phase
            assert phase is Phase.RUNNING or self.run.deadline < math.inf, f"{phase} could hang"
            due = self._agenda[0][0] if self._agenda else math.inf
            assert min(due, self.run.deadline) < math.inf, "the lead waits for nothing"
            self.now = max(self.now, min(due, self.run.deadline))
            if self.run.deadline <= due:
                self._handle(events.Tick())
            else:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
        raise AssertionError("the run does not end")

    def _after(self, delay_s, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action, arguments))

    def _over_link(self, link, action, *arguments):
        at = max(self._link_free_at[link], self.now + self.dice.choice(DELAYS_S))
        self._link_free_at[link] = at
        heapq.heappush(self._agenda, (at, next(self._order), action, arguments))

    def _tell(self, node, news):
        if node not in self.lost:
            self._over_link((node, "up"), self._handle, news, node)

    def _handle(self, event, node=""):
        if isinstance(event, protocol.Signalled) and event.number != signal.SIGUSR1:
            self.stopped_by_signal = True
        self.run.handle(event, self.now, node)
        self._carry_out()
        if self.late_dice and self.run.attempt.number:
            self._send_late_message(self.late_dice)

    def _send_late_message(self, dice):
        old, rank = dice.randrange(self.run.attempt.number), dice.choice(sorted(self.world))
        messages = [
            protocol.RankEnded(old, RankExit(rank, "returned")),
            protocol.RankEnded(old, RankExit(rank, "error", 1, "late")),
            protocol.WantsRequeue(old),
            protocol.Stacks(old, 0, [RankStack(rank, [("late.py", 1, "f")])]),
            protocol.HelperFailed(old, "late"),
            protocol.Done(old, [CutOff("n0", [rank], "late")]),
            protocol.StoreDropped(old),
            protocol.Progress(old, True),
        ]
        self.run.handle(dice.choice(messages), self.now, dice.choice(self.nodes))
        self._carry_out()

    def _carry_out(self):
        for effect in self.run.take_effects():
            self.effects.append((self.now, effect))
            if self.recovery.stall_timeout and self.now >= self.run.attempt.started_at + 200 - 1e-6:
                self.troubled.add(self.run.attempt.number)  # these ranks never make progress
            if isinstance(effect, events.Send):
                self._check(effect.order)
                self._over_link((effect.node, "down"), self._obey, *effect)

    def _check(self, order):
        if isinstance(order, protocol.Stop):
            assert self.stopped_by_signal or self.lost or order.attempt in self.troubled
        if isinstance(order, protocol.DropStore):
            assert not self.stopped_by_signal
            earlier = (number for number in self.started if number < order.attempt)
            assert set(itertools.product(earlier, self.nodes)) <= self._done

    # The agents

    def _obey(self, node, order):
        dice, attempt = self.dice, order.attempt
        if node in self.lost:
            return
        if isinstance(order, protocol.DropStore):
            if dice.random() < 0.95:
                self._tell(node, protocol.StoreDropped(attempt))
            else:
                self.troubled.add(attempt)
        elif isinstance(order, protocol.Start):
            self._start(node, attempt, order.assignment.layout.ranks)
        assert self._attempt_on.get(node) == attempt or isinstance(order, protocol.DropStore)
        ranks = sorted(self._alive.get((attempt, node), ()))
        if isinstance(order, protocol.SendStacks) and dice.random() < 0.9:
            stacks = [RankStack(rank, [(f"attempt{attempt}.py", rank, "f")]) for rank in ranks]
            self._tell(node, protocol.Stacks(attempt, order.request, stacks))
        elif isinstance(order, protocol.Stop):
            for rank in ranks:
                delay_s = dice.choice([0, 0, 2, order.patience_s, 60, 1e4])  # some resist KILL
                self._after(delay_s, self._end, node, attempt, rank, "stopped")
        elif isinstance(order, protocol.PassSignal):
            for rank in ranks:
                if fate := dice.choice([None, "signal", "requeue", "returned"]):
                    self._after(dice.choice([0, 5]), self._end, node, attempt, rank, fate)

    def _start(self, node, attempt, ranks):
        dice = self.dice
        self._attempt_on[node], self._alive[attempt, node] = attempt, set(ranks)
        self.started.add(attempt)
        for rank in ranks:
            delay_s = dice.choice([0, 0.1, dice.uniform(0, 10), dice.uniform(0, 10), 1e4])
            self._after(delay_s, self._end, node, attempt, rank, dice.choice(FATES))
        if dice.random() < 0.03:
            self._after(dice.uniform(0, 10), self._fail_helper, node, attempt)

    def _end(self, node, attempt, rank, fate):
        alive = self._alive[attempt, node]
        if rank not in alive or node in self.lost:
            return
        alive.remove(rank)
        if fate == "requeue":
            self.asked_requeue.add(attempt)
            self._tell(node, protocol.WantsRequeue(attempt))
        if fate in ("returned", "requeue", "dies in teardown"):
            self._tell(node, protocol.RankEnded(attempt, RankExit(rank, "returned")))
        if fate in ("returned", "requeue"):
            self.returned[attempt].add(rank)
        else:
            self.troubled.add(attempt)
            kind = fate.replace("dies in teardown", "signal")
            status = {"stopped": 0, "signal": self.dice.choice([137, 143])}.get(kind, 1)
            exit = RankExit(rank, kind, status, f"of attempt{attempt}", timed_out=rank % 2 == 0)
            self._tell(node, protocol.RankEnded(attempt, exit))
        if not alive:
            self._done.add((attempt, node))
            self._tell(node, protocol.Done(attempt))

    def _fail_helper(self, node, attempt):
        self.troubled.add(attempt)
        self._tell(node, protocol.HelperFailed(attempt, f"of attempt{attempt}"))

    def _signal(self, node):
        number = self.dice.choice(SIGNALS)
        self._tell(node, protocol.Signalled(number, again=self.dice.random() < 0.3))
        if number == signal.SIGTERM and self.dice.random() < 0.5:
            self._after(5, self._handle, events.KillExpected(30))

    def _lose(self, node):
        self._tell(node, protocol.Lost(silent=self.dice.random() < 0.5))
        self.lost.add(node)

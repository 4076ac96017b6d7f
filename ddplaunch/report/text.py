"""Format a run's result as the last lines of its log."""

from collections.abc import Iterator, Sequence

from ddplaunch.base.ranges import compress_hosts, ranks_named
from ddplaunch.report.result import AttemptResult, CutOff, Failure, Hint, RunResult, Trace
from ddplaunch.schedulers.interface import Advice

MAX_LINES = 25
_MAX_LINE_LENGTH = 400
_MAX_NOTES, _MAX_CUT_OFFS = 14, 8
_REQUEUED_FAULTS = ("hang", "lost node", "device")


def describe_run(result: RunResult, advice: Advice) -> str:
    # A script that exits for a requeue may cause errors in its peers.
    excused = result.requeue and not (result.failure and result.failure.kind in _REQUEUED_FAULTS)
    attempts = [each._replace(failure=None) if excused else each for each in result.attempts[-1:]]
    parts = [describe_attempt(attempt, advice) for attempt in attempts]
    if result.training_share is not None:  # A failure's verdict stays the last line.
        share = f"ddplaunch: {result.training_share:.0%} of the run's time was spent training"
        parts.insert(0 if attempts[-1].failure else len(parts), share)
    parts += [f"ddplaunch: error: {result.error}"] if result.error else []
    return "\n".join(filter(None, [*(f"ddplaunch: {line}" for line in result.summaries), *parts]))


def describe_attempt(attempt: AttemptResult, advice: Advice) -> str:
    lines = [f"ddplaunch: warning: {line}" for line in describe_cut_offs(attempt.cut_off)]
    if attempt.failure:
        lines += _report(attempt.failure, advice)
    return "\n".join(lines)


def describe_stall(stall: Failure) -> str:
    """Format a stall as a warning. The caller puts our name before the first line."""
    lines = [f"warning: {stall.summary}. It goes on; --stall-timeout would end it."]
    lines += [f"ddplaunch: {note}" for note in stall.notes]
    if stall.trace:
        lines.append(_in_full(stall.trace))
    return "\n".join(lines)


def describe_cut_offs(cut_off: Sequence[CutOff]) -> list[str]:
    """Return a line for each set of processes that were killed for the same reason."""
    alike: dict[tuple[str, str], list[CutOff]] = {}
    for each in cut_off:
        alike.setdefault((each.command, each.why), []).append(each)
    lines = []
    for (command, why), same in alike.items():
        ranks = [rank for each in same for rank in each.ranks]
        who = ranks_named(ranks) if ranks else f"`{command}`"
        verb = "were" if len(ranks) > 1 else "was"
        lines.append(f"{who} on {compress_hosts(each.host for each in same)} {verb} killed: {why}")
    more = len(lines) - _MAX_CUT_OFFS
    return [*lines[:_MAX_CUT_OFFS], f"and {more} more were killed"] if more > 0 else lines


def _hint(hint: Hint, advice: Advice) -> str:
    check_node = f"check that node's system log. If it recurs, {advice.leave_out}."
    hints: dict[Hint, str] = {
        "gpu memory": (
            "the GPU's memory ran out. Lower the batch size, or shard or checkpoint the model."
        ),
        "node memory": f"the node's memory ran out. {advice.more_memory}.",
        "shared memory": (
            "/dev/shm may be full. Use fewer DataLoader workers, or enlarge it "
            "(Docker: --shm-size)."
        ),
        "mismatch": (
            "ranks called different collectives, or sent different sizes. --debug shows both sides."
        ),
        "different collectives": "ranks wait in different collectives. --debug checks each call.",
        "early return": (
            "every rank must make the same collective calls; check for an early return."
        ),
        "killed": f"something outside killed it; {advice.who_kills}.",
        "missing module": (
            "the ranks run the Python that runs ddplaunch (in a job file: --python). Check that "
            "it has this module, and that every node sees the same files."
        ),
        "lost node": (
            f"{check_node} A run can outlive it with --spare-nodes, --nnodes MIN:MAX or "
            "--requeue-on lost-node."
        ),
        "bad node": check_node,
        "bad gpu": (
            f"the node is at fault; check it with nvidia-smi. If it recurs, {advice.leave_out}. "
            "A run can outlive it with --spare-nodes or --requeue-on lost-node."
        ),
        "our code": (
            "this error arose in ddplaunch's own code. Unless the script passed it a wrong value, "
            "that is our bug: please report it. `--no-python python SCRIPT` keeps us out of ranks."
        ),
        "terminated": f"{advice.who_terminates}. ctx.should_stop() lets you save.",
    }
    return hints[hint]


def _report(failure: Failure, advice: Advice) -> Iterator[str]:
    """Yield any traceback that is too long for the report, then the report, verdict last."""
    notes = list(failure.notes[:_MAX_NOTES])
    notes += [f"hint: {_hint(failure.hint, advice)}"] if failure.hint else []
    closing = [f"ddplaunch: {note}" for note in (*notes, f"failed: {failure.summary}")]
    trace = failure.trace
    lines = [f"ddplaunch: on {trace.who}:", *trace.text.splitlines()] if trace else []
    room = MAX_LINES - len(closing)
    shown = lines
    if len(lines) > room:
        left_out = f"  ... {len(lines) - room + 1} lines, in full above"
        shown = [*lines[:6], left_out, *lines[7 - room :]]
    shown = [line[:_MAX_LINE_LENGTH] for line in shown]
    if trace and shown != lines:
        yield _in_full(trace)
    yield from map(_in_full, failure.other_traces)
    yield from shown + closing


def _in_full(trace: Trace) -> str:
    return f"ddplaunch: in full, from {trace.who}:\n{trace.text}"

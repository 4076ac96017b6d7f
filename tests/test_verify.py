"""--verify finds runs that are wrong and exit 0, and leaves healthy ones alone."""

import re
from pathlib import Path

import pytest
from support.history import runs
from support.processes import SCRIPTS, ddplaunch, succeeded, write
from support.reports import HOST, verdict_of

pytestmark = pytest.mark.local

LOOPS, FRAMEWORKS = SCRIPTS / "verifying/loops.py", SCRIPTS / "verifying/frameworks.py"
HEALTHY = """
    fsdp2 tensor_parallel tensor_parallel_by_hand pipeline zero averaged_by_hand accumulation
    weights_averaged_now_and_then two_optimizers frozen_layer_and_batch_norm scaler_that_skips
    unshuffled_with_validation compiled closure
""".split()
WRONG = {
    "bypassed": r"\[replicas\] ranks 0-1 .* 0.weight after step 1",
    "never_wrapped": r"\[replicas\] ranks 0-1 .* never share a gradient",
    "changed_on_one_rank": r"\[replicas\] ranks 0-1 .* 2.bias",
    "clipped_on_one_rank": r"\[replicas\] ranks 0-1",
    "seeded_apart": r"\[replicas\] ranks 0-1 .* 0.weight at the start",
    "no_sampler": r"\[same-data\] ranks 0-1",
    "drawn_alike": r"\[same-data\] ranks 0-1",
    "drawn_alike_under_fsdp2": r"\[same-data\] ranks 0-1",
    "no_set_epoch": r"\[same-order\] .* steps 1 and 13",
    "seeded_every_epoch": r"\[same-order\] .* steps 1 and 25",
    "bad_batch": r"\[not-finite\] rank 1 .* step 23",
    "new_head": r"\[untrained\] .* 2.weight and 1 more",
    "never_cleared": r"\[stale-gradients\]",
    "cleared_too_late": r"\[lost-gradients\]",
}


SLOW_VARIANTS = "compiled closure tensor_parallel_by_hand drawn_alike_under_fsdp2 seeded_apart"


def each_of(loops):
    marks = dict.fromkeys(SLOW_VARIANTS.split(), pytest.mark.soak)
    return pytest.mark.parametrize("loop", [pytest.param(n, marks=marks.get(n, ())) for n in loops])


def verified(*words):
    return ddplaunch("--verify", "--nproc-per-node=2", *words)


@each_of(HEALTHY)
def test_healthy_loop_raises_no_alarm(loop):
    last_line = succeeded(verified(LOOPS, loop)).err.splitlines()[-1]
    assert re.match(r"ddplaunch: --verify found nothing .* checked: .*not-finite", last_line)
    assert "ended early" not in last_line


@each_of(WRONG)
def test_mistake_is_named(loop):
    result = verified(LOOPS, loop)
    assert (result.status, bool(re.match(WRONG[loop], verdict_of(result.err)))) == (1, True), result


@pytest.mark.core
def test_checks_change_no_bit_and_say_what_they_covered():
    result = succeeded(verified(LOOPS, "plain"))
    assert result.out == succeeded(ddplaunch("--nproc-per-node=2", LOOPS, "plain")).out
    assert result.err.splitlines()[-1] == (
        "ddplaunch: --verify found nothing in 36 steps; checked: replicas, same-data, same-order, "
        "not-finite, untrained, stale-gradients, lost-gradients"
    )


def test_finding_is_not_retried_and_reaches_the_report_and_status():
    result = verified("--max-restarts=2", "--log-dir=logs", LOOPS, "bypassed")
    assert re.search(r"steps at loops.py:\d+\n.*hint: call the DistributedDataParallel", result.err)
    (report,) = Path("logs").rglob("report.json")
    assert f"[replicas] ranks 0-1 on {HOST}" in report.read_text()
    (run,) = runs()
    assert (run["state"], run["restarts"], "[replicas]" in str(run)) == ("failed", 0, True)


def test_skipped_check_is_named_as_such():
    result = succeeded(verified("--verify-skip=same-data,same-order", LOOPS, "drawn_alike"))
    assert "not checked: same-data (skipped), same-order (skipped)" in result.err


def test_nothing_of_it_is_loaded_without_the_flag_and_a_run_with_no_steps_is_told_so():
    script = write("t.py", "import sys, torch; print(any('.verify' in n for n in sys.modules))")
    assert ddplaunch(script).out == "False\n"
    result = succeeded(ddplaunch("--verify", script))
    assert (result.out, "--verify checked nothing" in result.err) == ("True\n", True)


def test_ranks_on_several_nodes_are_compared(cluster):
    job = cluster.submit("-N2", f"ddplaunch --verify {LOOPS} bad_batch", ".")
    assert re.match(r"\[not-finite\] rank 1 on gpu\d+", verdict_of(job.finish().out))


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "check"),
    [
        ("lightning", "none"),
        ("trainer", "not-finite"),
        pytest.param("lightning", "same-data", marks=pytest.mark.soak),
        pytest.param("trainer", "none", marks=pytest.mark.soak),
        pytest.param("lightning", "not-finite", marks=pytest.mark.soak),
        pytest.param("lightning", "untrained", marks=pytest.mark.soak),
        pytest.param("trainer", "untrained", marks=pytest.mark.soak),
    ],
)
def test_frameworks_are_checked(framework, check):
    result = verified(FRAMEWORKS, framework, check)
    healthy = "checked: replicas, same-data, same-order, not-finite, untrained"
    expected = (0, healthy) if check == "none" else (1, f"failed: [{check}] rank")
    assert result.status == expected[0], result.err
    assert expected[1] in result.err.splitlines()[-1]

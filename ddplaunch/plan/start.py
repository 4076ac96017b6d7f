"""Decide how ranks start, and who starts the process group."""

import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.detect.imports import Import, Left
from ddplaunch.detect.script import Script
from ddplaunch.errors import UsageError
from ddplaunch.options import Options

# Each of these starts CUDA, or hooks it, as the process begins.
_PROFILER_VARIABLES = (
    *("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"),
    *("ROCP_TOOL_LIBRARIES", "HSA_TOOLS_LIB"),
)


StartMethod = Literal["fork", "spawn"]
GroupOwner = Literal["ours", "script", "none"]  # none: the script runs ranks and a store itself


class StartPlan(NamedTuple):
    method: StartMethod
    method_reason: str
    group: GroupOwner
    group_reason: str
    preload: tuple[str, ...]  # of torch
    preload_reason: str
    imports: Sequence[Import]  # to preload too, where the preloader finds them safe
    left: Sequence[Left]
    group_expected: str | None  # why the script should start one, if we left it to it unasked
    calls_init: bool
    polls_stop: bool  # it calls should_stop(), so TERM must wait for that
    will_heed_warning: bool  # even one that comes before it listens
    children_meet: bool  # processes of its own may meet at an address of its own


def plan_start(options: Options, entry: Entry, script: Script, env: Mapping[str, str]) -> StartPlan:
    method, method_reason = _method(options, entry, script, env)
    group, group_reason = _group(options, entry, script)
    preload: tuple[str, ...] = ()
    if method == "fork":
        preload = ("torch", "torch._dynamo") if script.needs_dynamo else ("torch",)
    reason = script.needs_dynamo if len(preload) > 1 else None
    expected = script.starts_group if options.init == "auto" else None
    calls_init = bool(script.calls_init)
    imports, left = _imports(options, entry) if method == "fork" else ((), ())
    return StartPlan(
        *(method, method_reason, group, group_reason, preload, reason or ""),
        *(imports, left, expected),
        calls_init=calls_init,
        polls_stop=bool(script.calls_should_stop and (calls_init or entry.function)),
        will_heed_warning=bool(script.calls_should_stop or script.uses_lightning),
        children_meet=bool(script.starts_processes and script.chooses_address)
        or bool(script.spawns_ranks and not script.reads_rank),
    )


def _method(
    options: Options, entry: Entry, script: Script, env: Mapping[str, str]
) -> tuple[StartMethod, str]:
    if entry.kind == "program":
        return "spawn", "--no-python"
    if options.start != "auto":
        return "fork" if options.start == "fork" else "spawn", options.sources["start"]
    if sys.platform != "linux":
        return "spawn", "fork is safe on Linux only"
    if profiler := next((name for name in _PROFILER_VARIABLES if name in env), None):
        return "spawn", f"a profiler set {profiler}"
    if script.sets_variables:
        return "spawn", f"sets {script.sets_variables}"
    return "fork", "torch is imported once"


def _imports(options: Options, entry: Entry) -> tuple[Sequence[Import], Sequence[Left]]:
    if sys.platform != "linux":  # imports are observed through /proc
        return (), ()
    from ddplaunch.detect.top_imports import find_top_imports

    top = find_top_imports(entry)
    if options.preload == ("auto",):
        return top.imports, top.left
    source = options.sources["preload"]
    named = () if options.preload == ("none",) else options.preload
    for name in named:
        if not find_module(name.partition(".")[0], [entry.first_path, *sys.path]):
            raise UsageError(
                f"{source} names {name!r}, but {sys.executable} finds no such module. "
                "Check the name, or install its package."
            )
    found = [*top.imports, *top.late]
    # The script's own statements bring the lazy members, and the variables that it sets first.
    imports = [each for each in found if any(f"{each.module}.".startswith(f"{n}.") for n in named)]
    imports += [Import(name) for name in named if name not in {each.module for each in imports}]
    why = f"{source}={','.join(options.preload)}"
    return imports, [Left(each.module, why) for each in found if each not in imports]


def _group(options: Options, entry: Entry, script: Script) -> tuple[GroupOwner, str]:
    if script.spawns_ranks and options.init == "never":
        return "none", script.spawns_ranks
    if options.init != "auto":
        return "ours" if options.init == "always" else "script", f"--init {options.init}"
    if (
        script.spawns_ranks
        and (script.starts_group or script.holds_rendezvous)
        and not script.reads_rank
    ):
        raise UsageError(
            f"{entry.target} starts ranks of its own ({script.spawns_ranks}), and each of ours "
            "would start them again. Call its function directly, or launch it with "
            "--nproc-per-node 1 --init never."
        )
    if entry.kind == "program":
        return "script", "--no-python"
    if script.starts_group:
        return "script", script.starts_group
    return "ours", "the script starts none"

"""Decide how ranks start, and who starts the process group."""

import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Startup
from ddplaunch.base.wire import record
from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.detect.preload_list import imports_torch
from ddplaunch.detect.script import Script
from ddplaunch.detect.top_imports import Import, find_top_imports

# A profiler that sets one of these starts CUDA, or hooks it, as the process begins.
_PROFILER_VARIABLES = """
    NSYS_PROFILING_SESSION_ID CUDA_INJECTION64_PATH NV_COMPUTE_PROFILER_PERFWORKS_DIR
    ROCP_TOOL_LIBRARIES HSA_TOOLS_LIB
""".split()
LATER_IMPORTS = "later imports"

GroupOwner = Literal["ours", "script"]


@record
class Preload(NamedTuple):
    """What is imported before the ranks are forked. With no imports, they are spawned."""

    imports: Sequence[Import]
    reason: str  # why ranks are forked, or spawned
    left: Mapping[str, str] = {}  # by module, why each rank imports it for itself
    named: Sequence[str] = ()  # by --preload


class StartPlan(NamedTuple):
    preload: Preload
    group: GroupOwner
    group_reason: str
    group_expected: str | None  # why the script should start one, if we left it to it unasked
    will_heed_warning: bool  # even one that comes before it listens


def plan_start(startup: Startup, entry: Entry, script: Script, env: Mapping[str, str]) -> StartPlan:
    group, group_reason = _group(startup, entry, script)
    return StartPlan(
        preload=_preload(startup, entry, script, env),
        group=group,
        group_reason=group_reason,
        group_expected=script.starts_group if startup.init == "auto" else None,
        will_heed_warning=bool(script.calls_should_stop or script.resumes),
    )


def _preload(startup: Startup, entry: Entry, script: Script, env: Mapping[str, str]) -> Preload:
    named = [name for name in startup.preload if name not in ("auto", "none")]
    if why := _why_spawn(startup, entry, env):
        return Preload((), why, named=named)
    for name in named:
        if not find_module(name.partition(".")[0], [entry.first_path, *sys.path]):
            raise UsageError(
                f"{startup.sources['preload']} names {name!r}, but {sys.executable} finds no such "
                "module. Check the name, or install its package."
            )
    top = find_top_imports(entry, named)
    imports, reason = list(top.imports), "the script begins by importing torch"
    left = {LATER_IMPORTS: top.ended_by} if top.ended_by else {}

    def add_early(module: str, obstacle: str | None) -> None:
        if obstacle:
            left[module] = f"the script {obstacle}"
        else:
            imports.append(Import(module, early=True))

    def change_before(module: str) -> str | None:
        return None if module.partition(".")[0] in script.imported_first else script.changes_imports

    if not any(imports_torch(each.module) for each in imports):
        if startup.start != "fork" and (not named or change_before("torch")):
            return Preload((), top.ended_by or "the script does not import torch", named=named)
        reason = startup.sources["start" if startup.start == "fork" else "preload"]
        add_early("torch", None)
    if startup.preload == ("none",):
        imports = [each for each in imports if each.module.partition(".")[0] == "torch"]
        imports = imports or [Import("torch", early=True)]
        left = {LATER_IMPORTS: f"{startup.sources['preload']}=none"}
    # One of them may prepare for the next, so they keep the script's order.
    place = {name: n for n, name in enumerate(dict.fromkeys(script.imported_first))}
    for name in sorted(named, key=lambda name: place.get(name.partition(".")[0], len(place))):
        if all(each.module != name for each in imports):
            add_early(name, change_before(name))
    if script.needs_dynamo:
        add_early("torch._dynamo", script.affects_dynamo)
    return Preload(imports, reason, left, named)


def _why_spawn(startup: Startup, entry: Entry, env: Mapping[str, str]) -> str | None:
    if entry.kind == "program":
        return "--no-python"
    if startup.start == "spawn":
        return startup.sources["start"]
    if sys.platform != "linux":
        return "fork is safe on Linux only"
    profiler = next((name for name in _PROFILER_VARIABLES if name in env), None)
    return f"a profiler set {profiler}" if profiler and startup.start == "auto" else None


def _group(startup: Startup, entry: Entry, script: Script) -> tuple[GroupOwner, str]:
    if startup.init != "auto":
        return "ours" if startup.init == "always" else "script", f"--init {startup.init}"
    if entry.kind == "program":
        return "script", "--no-python"
    if script.starts_group:
        return "script", script.starts_group
    return "ours", "the script starts none"

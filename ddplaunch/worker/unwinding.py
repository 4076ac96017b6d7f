"""Whether an exception whose `finally` block is running is sure to end the script."""

import ast
import builtins
import os
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from ddplaunch.stacks import is_ours


def will_end_script(error: BaseException, started_at: float) -> bool:
    """Reads the source around each frame that it has yet to pass. In doubt, the answer is no."""
    frame: FrameType | None = error.__traceback__.tb_frame if error.__traceback__ else None
    innermost = frame
    while frame:
        if not is_ours(frame.f_code.co_filename):
            around = _nodes_around(frame, started_at)
            if around is None or any(_may_stop(node, frame, error) for node in around):
                return False
            blocks = (getattr(node, "finalbody", ()) for node in around)
            if frame is innermost and not any(_within(frame.f_lineno, each) for each in blocks):
                return False
        frame = frame.f_back
    return innermost is not None and not is_ours(innermost.f_code.co_filename)


def _nodes_around(frame: FrameType, started_at: float) -> list[ast.AST] | None:
    """None if the source is not to be had, or may not be what is running."""
    file = frame.f_code.co_filename
    try:
        if os.path.getmtime(file) > started_at:
            return None
        nodes = ast.walk(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    blocks = (node for node in nodes if isinstance(node, ast.stmt | ast.ExceptHandler))
    return [node for node in blocks if _within(frame.f_lineno, [node])]


def _within(line: int, block: Sequence[ast.stmt | ast.ExceptHandler]) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or line)


def _may_stop(node: ast.AST, frame: FrameType, error: BaseException) -> bool:
    if isinstance(node, ast.FunctionDef):  # Python itself catches some of what these raise
        special = node.name.startswith("__") and node.name not in ("__init__", "__call__")
        return special or any("property" in ast.unparse(each) for each in node.decorator_list)
    if isinstance(node, ast.Try):
        catches = any(_may_catch(each.type, frame, error) for each in node.handlers)
        return (catches and _within(frame.f_lineno, node.body)) or _leaves(node.finalbody)
    return type(node).__name__ in ("With", "AsyncFunctionDef", "ExceptHandler", "TryStar")


def _may_catch(kind: ast.expr | None, frame: FrameType, error: BaseException) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_may_catch(each, frame, error) for each in kind.elts)
    code = frame.f_code
    own_names = (*frame.f_globals, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if not isinstance(kind, ast.Name) or kind.id in own_names:
        return True
    builtin = getattr(builtins, kind.id, None)
    return not isinstance(builtin, type) or isinstance(error, builtin)


def _leaves(block: Sequence[ast.stmt]) -> bool:
    """Whether a `finally` block may drop the exception, or put something in its place."""
    return any(
        isinstance(node, ast.Return | ast.Continue | ast.Break | ast.Raise | ast.Yield)
        or (
            isinstance(node, ast.Call)
            and ast.unparse(node.func).endswith(("exit", "quit", "requeue"))
        )
        for statement in block
        for node in ast.walk(statement)
    )

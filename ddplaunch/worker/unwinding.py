"""Whether an exception that is being handled right now is sure to end the script."""

import ast
import builtins
import linecache
from collections.abc import Sequence
from types import FrameType

from ddplaunch.processes import OUR_FOLDER


def will_end_script(error: BaseException) -> bool:
    """Reads the source around each frame that it has yet to pass. In doubt, the answer is no."""
    frame: FrameType | None = error.__traceback__.tb_frame if error.__traceback__ else None
    if frame is None:
        return False
    while frame:
        file = frame.f_code.co_filename
        passes_on = file.startswith(OUR_FOLDER) or file.endswith(("contextlib.py", "runpy.py"))
        if not passes_on and file != "<frozen runpy>":
            try:
                tree = ast.parse("".join(linecache.getlines(file)) or "?")
            except (SyntaxError, ValueError):
                return False
            if any(_may_stop(node, frame.f_lineno, error) for node in ast.walk(tree)):
                return False
        frame = frame.f_back
    return True


def _within(line: int, block: Sequence[ast.stmt]) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or line)


def _may_stop(node: ast.AST, line: int, error: BaseException) -> bool:
    if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or line):
        return any("suppress" in ast.unparse(item) for item in node.items)
    if isinstance(node, ast.ExceptHandler):
        return _within(line, node.body) and not _always_raises(node.body)
    if not isinstance(node, ast.Try) or not node.lineno <= line <= (node.end_lineno or line):
        return False
    catchers = [each for each in node.handlers if _may_catch(each.type, error)]
    caught = _within(line, node.body) and not all(_always_raises(each.body) for each in catchers)
    return caught or _jumps(node.finalbody)


def _may_catch(kind: ast.expr | None, error: BaseException) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_may_catch(each, error) for each in kind.elts)
    builtin = getattr(builtins, kind.id, None) if isinstance(kind, ast.Name) else None
    return not isinstance(builtin, type) or isinstance(error, builtin)


def _jumps(block: Sequence[ast.stmt]) -> bool:
    nodes = (node for statement in block for node in ast.walk(statement))
    return any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in nodes)


def _always_raises(block: Sequence[ast.stmt]) -> bool:
    last = block[-1]
    return isinstance(last, ast.Raise) and last.exc is None and not _jumps(block)

"""Write a run's result to report.json, in the format that docs/formats.md gives."""

import json
import os
from pathlib import Path
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.report.result import AttemptResult, Failure, RunResult
from ddplaunch.report.text import describe_cut_offs

FORMAT_VERSION = 1


def write_report(path: Path, result: RunResult, requeues: int) -> None:
    content = {
        "version": FORMAT_VERSION,
        "run_id": result.run_id,
        "status": result.status,
        "requeue": result.requeue,
        "requeues": requeues,
        "error": result.error or None,
        "started_at": result.attempts[0].started_at,
        "ended_at": result.attempts[-1].ended_at,
        "hosts": result.attempts[-1].hosts,
        "attempts": list(map(_attempt, result.attempts)),
        "restarts": result.restarts,
        "events": [each._asdict() for each in result.events],
        "training_share": result.training_share,
        "earlier": _before_requeues(path, result.run_id, requeues),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, content)


def amend_report(path: Path, run_id: str, status: int, error: str) -> None:
    """Add to this run's report an error that arose after the last attempt."""
    with ignoring(ValueError, LookupError, TypeError):
        if (content := json.loads(path.read_bytes()))["run_id"] == run_id:
            _replace(path, content | {"status": status, "error": error})


def _replace(path: Path, content: object) -> None:
    draft = path.with_name(f".report-{os.urandom(4).hex()}.json")
    try:
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _attempt(attempt: AttemptResult) -> dict[str, object]:
    return {
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "training_s": attempt.training_s,
        "hosts": attempt.hosts,
        "failure": attempt.failure and _failure(attempt.failure),
        "cut_off": describe_cut_offs(attempt.cut_off),
    }


def _failure(failure: Failure) -> dict[str, object]:
    return {
        "kind": failure.kind,
        "status": failure.status,
        "ranks": failure.ranks,
        "hosts": failure.hosts,
        "summary": failure.summary,
        "detail": failure.trace.text if failure.trace else "",
    }


def _before_requeues(path: Path, run_id: str, requeues: int) -> list[Any]:
    """Return the reports that this run wrote before it was requeued."""
    with ignoring(OSError, ValueError, LookupError, TypeError):
        last = json.loads(path.read_bytes())
        if last["run_id"] == run_id:
            return [each for each in (*last.pop("earlier"), last) if each["requeues"] < requeues]
    return []

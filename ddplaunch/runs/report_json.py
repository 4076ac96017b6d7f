"""report.json: the record of a run, for programs. docs/failures.md gives the format."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddplaunch.lead.blame import Failure
from ddplaunch.runs.result import RunResult

FORMAT_VERSION = 1


def write_run_report(
    folder: Path, outcome: RunResult, hosts: Mapping[int, str], attempts: Sequence[Failure | None]
) -> None:
    failures = [
        report
        and {
            "kind": report.kind,
            "status": report.status,
            "ranks": list(report.ranks),
            "hosts": list(report.hosts),
            "summary": report.headline,
            "detail": report.detail,
        }
        for report in attempts
    ]
    content = {
        "version": FORMAT_VERSION,
        "status": outcome.status,
        "requeue": outcome.requeue,
        "hosts": [hosts[rank] for rank in sorted(hosts)],
        "attempts": [{"failure": failure} for failure in failures],
    }
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".report-{os.getpid()}.json"
    draft.write_text(json.dumps(content, indent=2) + "\n")
    draft.replace(folder / "report.json")

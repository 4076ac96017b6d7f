"""Read what scripts/where.py wrote."""

import json
from pathlib import Path

from support.processes import SCRIPTS

WHERE = SCRIPTS / "where.py"


def ranks_seen(result, name=""):
    """Each rank's facts, in order, once the launch has succeeded and formed exactly one group."""
    assert result.status == 0, result.out + result.err
    files = list(Path().glob(f"where-{name}-*.json"))
    ranks = sorted((json.loads(file.read_text()) for file in files), key=lambda each: each["rank"])
    for file in files:
        file.unlink()
    size = len(ranks)
    assert size, result.out + result.err
    assert [(r["rank"], r["world_size"]) for r in ranks] == [(n, size) for n in range(size)]
    assert {rank["sum"] for rank in ranks} == {size * (size + 1) / 2}
    return ranks


def column(ranks, name):
    """One fact of every rank. A name in capitals is a variable."""
    return [rank["env"].get(name) if name.isupper() else rank[name] for rank in ranks]

"""Run the function given to spawn() in one rank, reading it from the launcher's folder."""

import linecache
import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import torch  # noqa: F401 (a rank that was not forked starts its group on this import)

from ddplaunch.base.errors import LaunchError


def main(folder: Path) -> None:
    rank = int(os.environ["RANK"])
    sys.path[:], cells, call = pickle.loads((folder / "call").read_bytes())
    linecache.cache.update(cells)
    function, arguments = pickle.loads(call)
    result = function(rank, *arguments)
    try:
        packed = cloudpickle.dumps(result)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise LaunchError(
            f"spawn cannot bring back what the function returned: {error}. "
            "Return tensors, or other values that can be pickled."
        ) from None
    (folder / f"result-{rank}").write_bytes(packed)


if __name__ == "__main__":
    main(Path(sys.argv.pop()))

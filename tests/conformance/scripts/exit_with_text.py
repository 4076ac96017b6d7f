"""sys.exit with a text fails the job, after the exit handlers have run."""

import atexit
import os
import sys
from pathlib import Path

if os.environ["RANK"] == "0":
    atexit.register(Path("cleaned.txt").write_text, "cleaned up")
    sys.exit("no data was found")

"""The launcher fills in ${local_rank} wherever it stands in the script's arguments."""

import argparse
import os
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--local-rank", type=int, required=True)
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()
args.out.write_text(f"rank {os.environ['RANK']} was told {args.local_rank}\n")

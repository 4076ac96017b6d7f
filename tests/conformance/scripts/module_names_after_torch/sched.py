import os

WHOSE = f"the schedule of rank {os.environ.get('RANK')}"

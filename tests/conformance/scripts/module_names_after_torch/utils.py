import os

WHOSE = f"the helpers of rank {os.environ.get('RANK')}"

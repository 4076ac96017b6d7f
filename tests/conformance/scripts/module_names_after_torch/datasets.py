import os

WHOSE = f"the data of rank {os.environ.get('RANK')}"

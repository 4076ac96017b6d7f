import os

WHOSE = f"the models of rank {os.environ.get('RANK')}"

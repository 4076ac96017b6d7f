import os

QUIET = os.environ.get("RANK") != "0"


class tqdm:
    """This stands for the progress bar that torch imports."""

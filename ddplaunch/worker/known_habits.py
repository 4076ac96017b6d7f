"""Habits that have been read in their library's source, and found harmless or easy to make good.

Nothing is found by these tables. A habit that is not in them leaves its package to the ranks.
"""

READS_PID = "reads its process id"
READS_CLOCK = "reads the clock"
DRAWS = "draws a random number"
USES_GENERATOR = "uses a global random generator"

# Modules whose own import is not judged: the preloader renews what they set up.
TRUSTED = {"torch", "numpy", "ddplaunch"}
# Nor is any import below this one, just as when it is preloaded for the script's own sake.
TRUSTED_THROUGHOUT = "torch._dynamo"

# By the package that makes the call.
HARMLESS = {
    # Each keeps the id in order to notice a fork.
    READS_PID: {"filelock", "fsspec", "psutil", "logging", "tempfile", "torch"},
    READS_CLOCK: {"dateutil", "logging", "torch"},  # dateutil keeps the year
    # The first two are renewed after a fork. sympy, which torch brings, numbers its dummies.
    DRAWS: {"multiprocess", "tempfile", "sympy"},
    USES_GENERATOR: {"rich"},  # for the ids of a terminal's hyperlinks
}
# Its allocator stops using it in a forked child.
HARMLESS_THREADS = {"jemalloc_bg_thd"}

# A module's one-line assignment to this name runs again in each rank. Until then a tripwire
# stands in for the value, so an import that uses it is found out.
RENEWED = {
    "lightning.fabric.utilities.rank_zero": "rank_zero_only.rank",
    "lightning_fabric.utilities.rank_zero": "rank_zero_only.rank",
    "torchmetrics.utilities.prints": "rank_zero_only.rank",
    "transformers.utils.hub": "SESSION_ID",
}

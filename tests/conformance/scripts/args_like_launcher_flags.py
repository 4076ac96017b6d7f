"""Words after the script's name reach the script, even those that the launcher also knows."""

import sys

print(f"{sys.argv}\n", end="")

"""A folder with a __main__.py runs as the script, and is first on sys.path."""

import os
import sys

import settings

print(f"epochs {settings.EPOCHS} {sys.argv} {__spec__.name}\n", end="")
print(f"{os.path.relpath(__file__)} {os.path.relpath(sys.path[0])}\n", end="")

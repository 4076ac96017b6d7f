"""A wrapper's subprocess joins the launcher's group with the variables that it inherits."""

import subprocess
import sys

subprocess.run([sys.executable, "worker.py"], check=True)
print("the wrapper is done\n", end="")

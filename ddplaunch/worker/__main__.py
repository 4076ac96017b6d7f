"""`preload FD torch|- PATH NAME` is the preloader; `rank ORDER ARGS...` is a spawned rank."""

import os
import sys

from ddplaunch.detect.entry import drop_working_directory

drop_working_directory()


def main() -> None:
    from ddplaunch.worker import preloader, run_script

    role, first, *rest = sys.argv[1:]
    if role == "preload":
        # The terminal's signals reach the agent alone, which decides. Not by posix_spawn's
        # setsid, which conda's builds of Python lack.
        os.setsid()
        order = preloader.serve(int(first), import_torch=rest[0] == "torch", first_path=rest[1])
    else:
        order = run_script.Order.from_command(first, rest)
    run_script.run(order)


main()

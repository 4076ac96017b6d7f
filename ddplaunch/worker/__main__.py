"""`preload FD torch|- PATH NAME` is the preloader; `rank ORDER ARGS...` is a spawned rank."""

import os
import sys

from ddplaunch.own_path import drop_working_directory

drop_working_directory()


def main() -> None:
    role, first, *rest = sys.argv[1:]
    if role == "preload":
        # The terminal's signals reach the agent alone, which decides. Not by posix_spawn's
        # setsid, which conda's builds of Python lack.
        os.setsid()
    from ddplaunch.worker import preloader
    from ddplaunch.worker.order import Order
    from ddplaunch.worker.quick_exit import QuickExit

    quick_exit = QuickExit()
    if role == "preload" and rest[0] != "torch":  # it only spawns, so it needs no more
        preloader.serve(int(first), False, rest[1], quick_exit)
    from ddplaunch.worker import run_script
    from ddplaunch.worker.teardown import Teardown

    teardown = Teardown()
    if role == "preload":
        order = preloader.serve(int(first), True, rest[1], quick_exit)
    else:
        order = Order.from_command(first, rest)
    run_script.run(order, teardown)


main()

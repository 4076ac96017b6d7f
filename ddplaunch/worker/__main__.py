"""`preload FD torch|- PATH NAME` is the preloader; `rank ORDER ARGS...` is a spawned rank."""

import os
import sys

from ddplaunch.own_path import drop_working_directory

drop_working_directory()


def main() -> None:
    from ddplaunch.worker import preloader, run_script
    from ddplaunch.worker.order import Order
    from ddplaunch.worker.quick_exit import QuickExit
    from ddplaunch.worker.teardown import Teardown

    quick_exit, teardown = QuickExit(), Teardown()
    role, first, *rest = sys.argv[1:]
    if role == "preload":
        # The terminal's signals reach the agent alone, which decides. Not by posix_spawn's
        # setsid, which conda's builds of Python lack.
        os.setsid()
        order = preloader.serve(int(first), rest[0] == "torch", rest[1], quick_exit)
    else:
        order = Order.from_command(first, rest)
    run_script.run(order, teardown)


main()

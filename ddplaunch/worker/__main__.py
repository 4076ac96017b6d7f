"""The program of a preloader and of a spawned rank. `Order.command` builds its command line."""

import sys

from ddplaunch.own_path import drop_working_directory

drop_working_directory()

from ddplaunch import wire  # noqa: E402
from ddplaunch.preloading import Order  # noqa: E402
from ddplaunch.worker import preloader, run_script  # noqa: E402
from ddplaunch.worker.teardown import Teardown  # noqa: E402


def main() -> None:
    order: Order = wire.decode(sys.argv[1])
    order = order._replace(entry=order.entry._replace(arguments=sys.argv[3:]))
    teardown, early = Teardown(), None
    if order.preload:
        order, early = preloader.serve(order)
    run_script.run(order, teardown, early)


main()

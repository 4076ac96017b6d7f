"""The program of a preloader and of a spawned rank. `Order.command` builds its command line."""

import sys

from ddplaunch.base.own_path import drop_working_directory

drop_working_directory()

from ddplaunch.base import wire
from ddplaunch.comms.preloading import Order
from ddplaunch.rank.hooks.teardown import Teardown
from ddplaunch.rank.start import (
    preloader,
    run_script,
)


def main() -> None:
    order: Order = wire.decode(sys.argv[1])
    order = order._replace(entry=order.entry._replace(arguments=sys.argv[3:]))
    teardown, early = Teardown(), None
    if order.preload:
        order, early = preloader.serve(order)
    run_script.run(order, teardown, early)


main()

"""Prints the seconds that one call of should_stop() takes."""

import timeit

import ddplaunch

ctx = ddplaunch.init()
seconds = timeit.timeit(ctx.should_stop, number=100_000) / 100_000
if ctx.is_main:
    print(seconds)

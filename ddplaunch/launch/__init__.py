"""This package chooses this process's role in a launch, starts the agents and waits for them.

It may import `agent`, `lead`, `comms` and all below `comms`.
"""

"""This package checks an allocation, by running ranks in it and judging what they record.

It may import `rank`, `comms` and all below `comms`.
"""

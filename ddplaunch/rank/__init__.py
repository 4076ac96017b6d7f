"""This package holds what runs in the user's process.

It may import torch, `comms` and all below `comms`.
"""

"""Decide: pure functions from facts to ranks, devices, backend, network and variables."""

"""Decide for the whole job: when it has failed, why, and what comes next."""

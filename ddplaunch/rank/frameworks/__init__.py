"""This package has the callbacks that stop a framework between two steps, to save for a requeue."""

"""This package observes the training under --verify. It only reads, and the lead judges."""

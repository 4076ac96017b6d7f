"""Who started this process, and what they can do for it."""

"""Act in the user's process."""

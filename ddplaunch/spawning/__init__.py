"""spawn(): in its caller, in its launcher and in its ranks."""

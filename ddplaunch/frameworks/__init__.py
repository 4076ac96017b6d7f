"""One file for each framework that we stop between two steps. These run in a rank."""

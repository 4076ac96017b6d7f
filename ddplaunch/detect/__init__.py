"""Read: options, variables, GPUs, interfaces and the script become frozen facts."""

"""Act on a node: supervision, the lead's decisions, logs and the report. No torch."""

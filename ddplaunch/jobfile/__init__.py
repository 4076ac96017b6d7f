"""Job files: schema, rendering, submission."""

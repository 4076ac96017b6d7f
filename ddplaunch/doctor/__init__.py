"""Check an allocation: what its ranks record, and the verdict on that."""

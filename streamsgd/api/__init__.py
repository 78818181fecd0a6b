"""The engine as a Python object: rows come from the caller, and not from Kafka."""

"""The Kafka adapter, and the only importer of kafka-python."""

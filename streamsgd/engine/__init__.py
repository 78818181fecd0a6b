"""One partition's log to its checkpoint: no Kafka, files or clocks."""

"""A log of messages to checkpoints, and checkpoints to a model: no Kafka, files or clocks."""

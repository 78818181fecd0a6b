"""An online learner on Apache Kafka."""

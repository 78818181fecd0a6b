"""Messages to tables: JSON, Avro, the Schema Registry and the envelopes."""

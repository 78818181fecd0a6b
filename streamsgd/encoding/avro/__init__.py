"""Avro in Confluent's wire format: a zero byte, a schema's id, and one record."""

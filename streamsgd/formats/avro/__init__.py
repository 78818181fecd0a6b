"""Avro records of one schema."""

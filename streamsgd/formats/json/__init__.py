"""JSON messages, read and written."""

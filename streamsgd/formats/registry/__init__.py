"""A Schema Registry: how to reach it, and the prefix that names a message's schema."""

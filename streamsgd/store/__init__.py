"""A model's own topics: checkpoints, commands and history, and how to read them safely."""

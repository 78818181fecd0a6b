"""Replays a dataset as shuffled messages."""

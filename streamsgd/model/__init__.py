"""Checkpoints to the model that is served: merge, verdict, report, model file, predictions."""

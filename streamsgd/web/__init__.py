"""Predictions and the dashboard over HTTP."""

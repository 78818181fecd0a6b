"""The labels' topic, as a learner reads it ahead of the rows."""

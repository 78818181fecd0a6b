"""More than two classes: a score for each, and their softmax as the probabilities."""

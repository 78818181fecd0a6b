"""What the commands run: learner, scorer, monitor, fit and the local broker."""

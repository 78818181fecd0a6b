"""The long-running parts: learner, monitor and local broker."""

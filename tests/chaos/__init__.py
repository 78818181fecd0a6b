"""Seeded faults against real learners on three brokers, and a comparison with an unbroken run."""

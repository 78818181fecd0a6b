"""Tables to features: what each field is taken for, and the one loop that applies it."""

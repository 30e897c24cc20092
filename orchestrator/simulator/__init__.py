"""The simulator runs the real router, schedulers and caches against a clock, with each step replaced by its cost."""

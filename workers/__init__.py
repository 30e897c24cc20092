"""This package is one rank: its share of the model, its caches and its engine loop."""

"""The ranks communicate through these process groups and collectives."""

"""Trains the DSpark drafter of nano-k3."""

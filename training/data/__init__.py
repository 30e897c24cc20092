"""These modules generate nano-k3's training data."""

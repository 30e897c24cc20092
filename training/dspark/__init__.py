"""These modules train the DSpark drafter of nano-k3."""

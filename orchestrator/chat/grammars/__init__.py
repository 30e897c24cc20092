"""Constrained decoding: a request's demands as an llguidance grammar, and the masks that follow from it."""

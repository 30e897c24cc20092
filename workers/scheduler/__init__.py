"""The scheduler decides which requests' tokens run in each step. It needs no torch."""

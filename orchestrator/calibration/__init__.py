"""Calibration times real steps on this machine's CPU, and fits the cost model's coefficients to them."""

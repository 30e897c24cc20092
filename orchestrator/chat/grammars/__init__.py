"""This package implements structured outputs (guided decoding): llguidance grammars, and their token bitmasks."""

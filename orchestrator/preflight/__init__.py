"""Decide whether a recipe can work, with no GPU, no weights, no torch and no Ray.

`verdict` is the way in. It makes a `Case`, holds its `Budget` against the `rules`, and looks for `remedies`.
"""

"""Preflight decides whether a recipe can work, with no GPU, no weights, no torch and no Ray.

`verdict` is the way in. It has `reading` make a `PreflightInput`, holds that input's `Budget` against the `rules`, and
looks for `remedies` to the problems that they find.
"""

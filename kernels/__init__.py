"""Each operator has a package, with its contract in `__init__.py`, a torch version and a Triton version.

`suite` loads a version of each operator, and `registry` says which versions run where.
"""

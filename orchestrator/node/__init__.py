"""This code runs on each node: the ranks' actors, `kimi-launch join`, and the checks of what a node needs.

`actor` wraps one rank's `Worker`. `join` adds a machine to a launch, and its child `daemon` holds that machine's Ray.
"""

"""This code runs on each node: the ranks' actors, `kimi-launch join`, and the checks of what a node needs."""

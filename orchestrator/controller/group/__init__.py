"""The controller starts, watches and ends the ranks' actors as one group."""

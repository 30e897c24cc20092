"""The real coding agents, run against a real deployment."""

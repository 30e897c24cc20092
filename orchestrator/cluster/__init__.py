"""Ray: starting it, placing the ranks, watching them and routing requests to replicas."""

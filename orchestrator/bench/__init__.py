"""A closed-loop concurrency sweep against a running server."""

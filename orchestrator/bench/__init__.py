"""This package runs a closed-loop concurrency sweep against a running server."""

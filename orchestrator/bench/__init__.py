"""This package loads a running server, with a closed-loop concurrency sweep or with one of the workloads."""

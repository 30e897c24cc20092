"""These are the workloads that `simulate` and `bench` both run, and the report that both give."""

"""One folder an operator: its signature, a torch version and a Triton version."""

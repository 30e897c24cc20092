"""The `serve` stage runs the engine from end to end on one GPU, with no Ray."""

"""The sampler turns logits into tokens and log-probabilities."""

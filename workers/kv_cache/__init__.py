"""The KV cache manager keeps the books of pages and KDA states in both tiers. It needs no torch."""

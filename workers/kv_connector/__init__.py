"""This is the ranks' half of the KV connector: a decode rank reads its share of a cache from prefill ranks."""

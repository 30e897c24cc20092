"""These modules tell outside routers what each replica's cache holds, as vLLM does. See docs/caching.md."""

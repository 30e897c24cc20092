"""Telling outside routers what each replica's cache holds, as vLLM does. See docs/kv-events.md."""

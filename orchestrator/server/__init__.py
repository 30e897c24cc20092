"""This package is the HTTP API server. `app.py` has the routes, and `openai/` has OpenAI's protocol."""

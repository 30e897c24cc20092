"""These modules answer `POST /v1/chat/completions`."""

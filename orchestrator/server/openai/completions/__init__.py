"""These modules answer `POST /v1/completions`."""

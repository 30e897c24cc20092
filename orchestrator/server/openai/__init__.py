"""These modules implement OpenAI's protocol."""

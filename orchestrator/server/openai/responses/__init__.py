"""These modules speak OpenAI's Responses API, without its stored state."""

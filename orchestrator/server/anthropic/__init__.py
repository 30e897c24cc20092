"""These modules speak Anthropic's Messages API."""

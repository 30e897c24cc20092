"""This package turns conversations into token ids, and the model's ids back into reasoning, content and tool calls."""

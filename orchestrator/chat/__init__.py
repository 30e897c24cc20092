"""From conversations to token ids, and from the model's ids back to a reply."""

"""These modules fetch, decode and resize a conversation's images."""

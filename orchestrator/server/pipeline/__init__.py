"""These modules are the chat pipeline that every protocol shares: from a conversation to a stream of events."""

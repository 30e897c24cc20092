"""The router gives each request to the replica on which it costs least."""

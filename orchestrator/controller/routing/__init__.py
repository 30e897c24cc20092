"""The router gives each request to a replica, by its cached prefix or by load."""

"""The controller is the launcher's child process. It holds Ray's driver and the HTTP server.

`main` is its entry point. `supervisor` starts the ranks, gives them requests, and restarts them when one fails.
"""

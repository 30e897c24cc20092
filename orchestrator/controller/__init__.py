"""The controller is the launcher's child. It holds Ray's driver and the HTTP server, and supervises the ranks."""

"""The launcher is the user's process. It starts the controller, and shows how the launch is going."""

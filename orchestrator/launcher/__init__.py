"""The launcher is the user's process. It starts the controller, and shows how the launch is going.

`deployment.launch` is the way in. Ray keeps its address, token and signal handlers in process-wide state, so the
controller is a child process. That lets one program launch any number of deployments, and whichever of the two
processes is killed, the other cleans up.
"""

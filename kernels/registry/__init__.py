"""The registry says which kernel runs each operator, and with which launch configuration."""

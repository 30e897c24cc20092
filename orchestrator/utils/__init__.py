"""These helpers know nothing of models or deployments."""

"""A holder is a small process that keeps one rank's weights and host tier, so that they outlive the rank."""

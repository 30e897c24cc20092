"""What a deployment shows of itself: metrics, the status page and its twin for terminals."""

"""These modules compute how much memory a rank's caches and activations take."""

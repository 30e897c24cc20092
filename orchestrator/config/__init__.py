"""These modules derive the engine's settings from a recipe and its hardware."""

"""What makes the torch versions quick on a CPU."""

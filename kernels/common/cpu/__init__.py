"""These helpers make the torch versions quick on a CPU."""

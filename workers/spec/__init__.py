"""What a rank will hold, as plain data. Nothing here imports torch."""

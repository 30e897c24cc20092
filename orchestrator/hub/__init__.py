"""These modules find a model on disk, or download it from the Hugging Face Hub."""

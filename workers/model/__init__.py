"""The model's mathematics and the loading of its weights."""

"""The inventory states each tensor of a checkpoint once, with its shape and its split."""

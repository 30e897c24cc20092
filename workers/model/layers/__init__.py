"""The models are built from these layers."""

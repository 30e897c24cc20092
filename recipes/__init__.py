"""Shipped recipes; `models/` holds the published models' shapes and the demo model."""

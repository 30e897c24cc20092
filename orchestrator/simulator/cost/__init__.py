"""The cost model counts a step's work from the inventory, and prices it with a machine's profile."""

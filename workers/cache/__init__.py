"""The pools of MLA pages and KDA state, and who holds what."""

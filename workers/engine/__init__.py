"""The engine core of a replica's first rank, which joins its scheduler to its model runner."""

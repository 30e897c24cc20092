"""The self-check compares each kernel with its torch version, at the recipe's shapes."""

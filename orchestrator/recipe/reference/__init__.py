"""`make docs` writes the key reference, and a JSON Schema for editors, from the schema with these modules."""

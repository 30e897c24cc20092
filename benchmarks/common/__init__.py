"""The benchmark scripts share these modules."""

"""This package holds everything that is not a rank: recipes, preflight, Ray and HTTP."""

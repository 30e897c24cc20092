"""Each node is checked for the driver, the compiler and the packages that a recipe needs."""

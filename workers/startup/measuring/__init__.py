"""Where several kernels of an operator agree with torch, the ranks time them and take the fastest."""

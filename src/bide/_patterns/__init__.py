"""Features that stand on the kernel, and not on each other."""

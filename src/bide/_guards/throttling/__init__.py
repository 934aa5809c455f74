"""How the adaptive limiter finds a quota. Nothing here does I/O or reads a clock."""

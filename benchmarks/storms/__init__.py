"""Ways in which a dependency fails, simulated on virtual time, and how each library copes."""

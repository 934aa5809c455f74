"""Five ways in which a dependency fails, simulated on virtual time."""

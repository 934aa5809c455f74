"""Running one call under a policy."""

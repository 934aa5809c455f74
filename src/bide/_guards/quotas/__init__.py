"""Quotas that a server announces in its headers. Nothing here does I/O."""

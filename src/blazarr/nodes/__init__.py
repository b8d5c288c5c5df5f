"""Private support for arrays and groups."""

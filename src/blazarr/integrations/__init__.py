"""Adapters to other libraries. Each library finds its own through an entry point."""

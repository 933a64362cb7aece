"""The commands as functions, and the cache of compiled models."""

"""A model in, a package out. Start at pipeline.py."""

"""Kernels and calls to C, weights to a bundle, and both to a package."""

"""Reads ONNX files and checkpoints. Knows file formats, not targets."""

"""ONNX files to Relax. Only `importer` and what it uses need TVM."""

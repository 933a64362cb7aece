"""The float64 forward pass, which needs neither TVM nor a package."""

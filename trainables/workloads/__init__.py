"""The shipped workloads. Each is one file with a `build` function, to run by name or to copy."""

"""Benchmarks and long checks. They run from a clone, and are not part of the package."""

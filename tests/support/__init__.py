"""Helpers for the tests: a graph builder, the oracle, and the backends."""

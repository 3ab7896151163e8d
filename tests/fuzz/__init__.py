"""Differential fuzzing: random valid graphs, run in several ways that must agree."""

"""The hardware check: `python -m bench.hardware`. docs/testing.md describes it."""

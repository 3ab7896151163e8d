"""Graph rewrites, one to a file. Each changes a model in place; `pipeline.py` lists them in order."""

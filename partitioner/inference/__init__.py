"""Types and shapes, as far as they are known at load."""

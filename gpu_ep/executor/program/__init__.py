"""What is worked out once for each model: its operations, and their order in segments."""

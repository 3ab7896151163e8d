"""What each run does."""

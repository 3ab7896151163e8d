"""From a file to a checked, typed graph."""

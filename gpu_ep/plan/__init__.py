"""Plans: the launches that a segment needs for one set of input shapes, recorded as plain data."""

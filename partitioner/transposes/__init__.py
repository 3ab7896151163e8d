"""The transpose optimiser: moves Transposes through the nodes that read them, until they merge or cancel."""

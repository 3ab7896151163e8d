"""Norms with their neighbours."""

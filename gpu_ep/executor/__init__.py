"""Runs a placed graph: host steps in order, and GPU segments through plans that serve many shapes."""

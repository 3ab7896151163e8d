"""Runs a placed graph: host steps in order, and GPU segments through cached plans and graph replay."""

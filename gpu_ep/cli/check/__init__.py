"""`gpu-ep check`: compares a device's results with a reference's, and names the first node at fault."""

from .command import REFERENCES, check

__all__ = ["REFERENCES", "check"]

"""The `gpu-ep` command."""

"""A device for machines without a GPU: the same CUDA source, built by the host's C++ compiler."""

"""Data that stays on the GPU: OrtValue, IOBinding and DLPack."""

"""What a lowering works with: strided tensors, and the recorder of its launches."""

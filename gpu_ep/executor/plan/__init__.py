"""What is worked out once for a family of shapes. Nothing here launches."""

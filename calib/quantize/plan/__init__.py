"""What is quantized, and how."""

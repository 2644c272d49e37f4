"""TensorRT itself: building and explaining engines, making plugins, and checking the installation."""

"""The accuracy of a quantized model against the float one, for each task."""

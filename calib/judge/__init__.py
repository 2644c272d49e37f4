"""Says whether a quantized model is good: a judge for every output, of which the worst decides."""

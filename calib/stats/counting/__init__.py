"""The pass over the data, which counts every tensor's values."""

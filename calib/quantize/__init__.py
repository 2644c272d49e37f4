"""The jobs behind `export`, `eval` and `tune`."""

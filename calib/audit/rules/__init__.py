"""The rules of lint, with one module for each thing that a table or a model is checked against."""

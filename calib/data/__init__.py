"""From files to the arrays that a model takes."""

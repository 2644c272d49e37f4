"""How detectors lay out their outputs. A layout is recognised from shapes and values, never from names."""

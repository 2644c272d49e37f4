"""One file for each kind of output. `panel.KINDS` lists them."""

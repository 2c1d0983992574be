"""One module per op, with DIMENSIONS, SHAPES and `set_up`."""

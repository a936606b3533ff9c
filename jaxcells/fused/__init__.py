"""A gated cell over a whole sequence in one native call: code, compilation and derivatives."""

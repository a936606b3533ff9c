"""The layer protocol, the placement rule, shape checks and initialisers."""

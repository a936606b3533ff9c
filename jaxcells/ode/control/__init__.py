"""Choosing the steps: adaptive or fixed, and the errors that a method does not estimate itself."""

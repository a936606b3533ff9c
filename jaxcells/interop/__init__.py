"""Other libraries. Each module is imported only on request."""

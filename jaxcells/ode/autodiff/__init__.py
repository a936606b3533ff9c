"""The derivatives of a solve."""

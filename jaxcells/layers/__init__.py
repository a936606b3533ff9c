"""Sequence layers, containers and feed-forward layers."""

"""Formats a snapshot as metrics, JSON, a web page or terminal text. Nothing in this package judges a GPU."""

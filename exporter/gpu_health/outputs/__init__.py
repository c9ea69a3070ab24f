"""Outputs only format a snapshot."""

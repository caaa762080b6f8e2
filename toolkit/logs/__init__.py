"""Logged decisions: one reader for every kind of file."""

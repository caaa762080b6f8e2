"""Turning Python functions of tensors into graphs, for acting and for updates."""

"""The policies of a turn-based game."""

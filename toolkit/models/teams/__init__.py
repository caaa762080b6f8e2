"""The policies of an env with several agents."""

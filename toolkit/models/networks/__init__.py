"""The layers that agents are built from."""

"""The places where workers can run: processes, a thread, or Ray."""

"""The training recipes. Each is a script with a `Config` and a `train(config)`."""

"""Work around training: checking an env, and importing a checkpoint."""

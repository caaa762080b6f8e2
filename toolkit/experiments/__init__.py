"""Work around training: checking an env, sweeps, comparison, video, export, and importing a checkpoint."""

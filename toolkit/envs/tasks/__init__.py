"""Built-in tasks. Importing `toolkit.envs` registers them with Gymnasium."""

import gymnasium

gymnasium.register("toolkit/Catch-v0", "toolkit.envs.tasks.catch:Catch", reward_threshold=0.8)

"""Built-in tasks. Importing `toolkit.envs` registers them with Gymnasium."""

import gymnasium

gymnasium.register("toolkit/Catch-v0", "toolkit.envs.tasks.catch:Catch", reward_threshold=0.8)
gymnasium.register("toolkit/Series-v0", "toolkit.envs.tasks.series:Series")
gymnasium.register("toolkit/Navigation-v0", "toolkit.envs.tasks.navigation:Navigation", max_episode_steps=500)
gymnasium.register(
    "toolkit/Rooms-v0",
    "toolkit.envs.tasks.navigation:Rooms",
    max_episode_steps=100,
    vector_entry_point="toolkit.envs.tasks.navigation:ManyRooms",
)
gymnasium.register(
    "toolkit/CartPoleNoVelocity-v0",
    "toolkit.envs.tasks.no_velocity:cartpole",
    max_episode_steps=500,
    reward_threshold=475,
)
gymnasium.register(
    "toolkit/PendulumNoVelocity-v0", "toolkit.envs.tasks.no_velocity:pendulum", max_episode_steps=200
)

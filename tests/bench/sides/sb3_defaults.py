"""SB3 with its own defaults. It prints the greedy policy's mean return."""

import json
import sys

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.evaluation import evaluate_policy


def make(env):
    if env.startswith("MinAtar"):
        from minatar.gym import register_envs

        register_envs()
        return gymnasium.make(env, max_episode_steps=10_000)  # a greedy policy may loop for ever
    return gymnasium.make(env)


if __name__ == "__main__":
    recipe, env, frames, seed, episodes = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    training = make(env)
    if recipe == "csac":  # SB3's SAC has no discrete form
        recipe = "dqn" if isinstance(training.action_space, gymnasium.spaces.Discrete) else "sac"
    model = getattr(stable_baselines3, recipe.upper())("MlpPolicy", training, seed=seed, device="cpu")
    model.learn(frames)
    print(evaluate_policy(model, model.get_env(), episodes, warn=False)[0])

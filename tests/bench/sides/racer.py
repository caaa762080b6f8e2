"""One entrant of the race. It prints the clock and its frames when the last 20 episodes average the score.

Nothing heavy is imported up here, because each library's imports are part of its time.
"""

import collections
import json
import os
import signal
import sys
import time

RETURNS = collections.deque(maxlen=20)
ANSWER = os.fdopen(os.dup(1), "w")


def passes(episode_return, score, frames):
    RETURNS.append(episode_return)
    if len(RETURNS) < RETURNS.maxlen or sum(RETURNS) / len(RETURNS) < score:
        return False
    print(json.dumps([time.time(), frames]), file=ANSWER, flush=True)
    return True


def toolkit(recipe, env, score, seed, flags):
    """The command as a user types it, with a tap on its episodes."""
    from toolkit.cli import main, training

    def import_and_tap(name, load=training._import_recipe):
        module = load(name)
        from toolkit.run.run import Run

        def batches(run, *arguments, original=Run.batches, **options):
            for batch in original(run, *arguments, **options):
                frames = run.frames + batch.numel()
                if any(passes(e["return"], score, frames) for e in run._in_hand[0].episodes):
                    os.kill(os.getpid(), signal.SIGTERM)
                yield batch

        Run.batches = batches
        return module

    training._import_recipe = import_and_tap
    main(["train", recipe, "--env", env, "--seed", str(seed), *flags])


def peer(library, recipe, env, score, seed, settings):
    import gymnasium
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # SB3's faster choice
    envs = make_vec_env(
        lambda: gymnasium.make(env), settings.pop("n_envs", 1), seed
    )  # by id, it would render
    envs = VecNormalize(envs, gamma=settings["gamma"]) if settings.pop("normalize", False) else envs
    for name in settings.pop("linear", ()):
        settings[name] = lambda left, first=settings[name]: first * left
    if activation := settings.pop("activation", None):
        if library == "sbx":
            import flax.linen

            function = getattr(flax.linen, activation)
        else:
            function = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[activation]
        settings["policy_kwargs"]["activation_fn"] = function
    frames = settings.pop("frames", 1_000_000)
    model = getattr(__import__(library), recipe.upper())(
        "MlpPolicy", envs, seed=seed, device="cpu", **settings
    )

    def goes_on(names, _):
        ended = [info["episode"]["r"] for info in names["infos"] if "episode" in info]
        return not any(passes(float(total), score, model.num_timesteps) for total in ended)

    model.learn(frames, callback=goes_on)


def rl_tools(recipe, env, score, seed, settings):
    import gymnasium

    from tests.bench.sides.rl_tools import learner

    class Tap(gymnasium.Wrapper):
        total = frames = 0

        def step(self, action):
            result = self.env.step(action)
            self.total, self.frames = self.total + float(result[1]), self.frames + 1
            if result[2] or result[3]:
                if passes(self.total, score, self.frames):
                    os._exit(0)
                self.total = 0
            return result

    state = learner(env, seed, Tap, STEP_LIMIT=settings["frames"])
    while not state.step():
        pass


if __name__ == "__main__":
    os.dup2(2, 1)
    library, *arguments = json.loads(sys.argv[1])
    own = {"toolkit": toolkit, "rltools": rl_tools}
    own[library](*arguments) if library in own else peer(library, *arguments)

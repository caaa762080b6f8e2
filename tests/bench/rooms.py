"""The `rooms` presets on floor plans: held-out targets, held-out rooms, and learning one more room."""

import argparse
import shutil
from pathlib import Path

import toolkit
from tests.bench.measure import print_row
from tests.helpers import rows, summary
from toolkit.envs import scenes_from_plans
from toolkit.envs.tasks.navigation.scenes import load_scene
from toolkit.recipes import a3c, ppo

RECIPES = {"ppo": ppo, "a3c": a3c}
HELD_OUT, EPISODES = 16, 6_000
FIGURES = ("success", "spl", "random_success", "random_spl", "shortest_path")
NEW_ROOMS, MOST_FRAMES, ENOUGH = 2, 1_500_000, 0.9


def trained(name, seed, scenes, out):
    if not out.exists() or summary(out)["status"] != "finished":
        recipe = RECIPES[name]
        recipe.train(recipe.Config(preset="rooms", scenes=str(scenes), seed=seed, out=out, resume=True))
    return out


def report(run):
    scores = toolkit.evaluate(run, episodes=EPISODES, sample=True, seed=100)
    for group in (name[4:] for name in scores if name.startswith("spl/")):
        print_row(run.name, group, *(f"{scores[f'{name}/{group}']:.2f}" for name in FIGURES))


def frames_to_learn(room, start, seed, out):
    """Until an evaluation of 200 episodes has `ENOUGH` successes."""
    if start and toolkit.evaluate(start, scenes=room, episodes=200, sample=True)["success"] >= ENOUGH:
        return "0"

    def passed():
        return [row["frames"] for row in rows(out) if row.get("eval_success", 0) >= ENOUGH]

    if not out.exists():
        settings = {"frames": MOST_FRAMES, "lr_schedule": "constant", "eval_every": 40_000, "seed": seed}
        config = ppo.Config(preset="rooms", scenes=str(room), init_from=start, out=out, **settings)
        ppo.train(config, lambda run: passed() and run.stop())
    return f"{passed()[0]:,}" if passed() else f"over {MOST_FRAMES:,}"


def new_rooms(scenes, seeds, out):
    """The largest of the held-out rooms, because the others need no more training."""
    print_row("Room", "Seed", "Frames from the trained policy", "From scratch", header=True)
    by_size = sorted((scenes / "held-out").glob("*.h5"), key=lambda file: len(load_scene(file).graph))
    for file in by_size[-NEW_ROOMS:]:
        (room := out / file.stem).mkdir(exist_ok=True)
        shutil.copy2(file, room)
        for seed in seeds:
            starts = {"trained": str(out / f"ppo-{seed}"), "scratch": None}
            counts = [
                frames_to_learn(room, own, seed, room / f"{name}-{seed}") for name, own in starts.items()
            ]
            print_row(file.stem, seed, *counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path, help="a folder with ALFRED's FloorPlanN-layout.npy")
    parser.add_argument("--out", type=Path, default=Path("runs/rooms"), help="runs in it are used again")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    if not (scenes := options.out / "scenes").exists():
        scenes_from_plans(options.plans, scenes, features=1, hold_out=HELD_OUT)
    print_row("Run", "Episodes", *FIGURES, header=True)
    for name in options.recipes:
        for seed in options.seeds:
            report(trained(name, seed, scenes, options.out / f"{name}-{seed}"))
    if "ppo" in options.recipes:
        print()
        new_rooms(scenes, options.seeds, options.out)


if __name__ == "__main__":
    main()

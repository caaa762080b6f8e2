"""A3C and PPO on four floor plans, and the two tests of generalisation in Zhu et al. (2017)."""

import argparse
import shutil
from pathlib import Path

import numpy as np

import toolkit
from tests.bench.measure import print_row
from tests.helpers import rows, summary
from toolkit.envs import scenes_from_plans
from toolkit.envs.tasks.navigation.scenes import load_scene
from toolkit.recipes import a3c, ppo

TRAINED, NEW = (1, 209, 301, 401), 430
FIGURES = (
    "success",
    "spl",
    "path_length",
    "shortest_path",
    "random_success",
    "random_spl",
    "random_path_length",
)


def scenes(options, name, numbers):
    folder = options.out / name
    for number in numbers:
        if not (folder / f"FloorPlan{number}-layout.h5").exists():
            scenes_from_plans(options.plans / f"FloorPlan{number}-layout.npy", folder)
    return folder


def trained(recipe, out, **settings):
    if not out.exists() or summary(out)["status"] != "finished":
        recipe.train(recipe.Config(preset="floor-plans", out=out, resume=True, **settings))
    return out


def report(label, run, **changes):
    scores = toolkit.evaluate(run, episodes=500, sample=True, **changes)
    print_row(label, *(f"{scores[name]:.3g}" for name in FIGURES))
    return scores


def unseen_targets(run, scores, folder):
    """For each trained target, the first state that is so many steps from it, and no nearer to another."""
    known = [name[4:].rpartition(":")[::2] for name in scores if name.startswith("spl/")]
    for steps in (1, 2, 4):
        targets = []
        for name in sorted({name for name, _ in known}):
            distances = load_scene(folder / f"{name}.h5").distance[
                [int(x) for own, x in known if own == name]
            ]
            is_that_far = distances.min(0) == steps
            found = {int(x) for row in distances for x in np.flatnonzero(is_that_far & (row == steps))[:1]}
            targets.append(f"{name}:{','.join(map(str, sorted(found)))}")
        report(f"unseen targets, {steps} from a trained one", run, targets=targets, max_episode_steps=100)


def new_room(options, run):
    """The room comes last in its folder, so its head is new, and only the shared layers are loaded."""
    folder = options.out / "five"
    if not folder.exists():
        shutil.copytree(options.out / "four", folder)
    scene = load_scene(scenes(options, "five", [NEW]) / f"FloorPlan{NEW}-layout.h5")
    targets = [f"{scene.path.stem}:{','.join(str(len(scene.graph) * i // 10) for i in (1, 3, 5, 7, 9))}"]
    settings = {"scenes": str(folder), "targets": targets, "frames": 600_000, "log_every": 20_000}
    settings |= {
        "envs": 32,
        "workers": 1,
        "entropy_scales": (),
        "lr_schedule": "constant",
        "eval_episodes": 1,
    }
    print_row("A new room", "Frames until 90% of training episodes succeed, for each seed", header=True)
    for label, start in (("from the shared layers", str(run)), ("from scratch", None)):
        counts = []
        for seed in options.seeds:
            out = options.out / f"new-{label.split()[-1]}-{seed}"

            def stop(own, out=out):
                if any(row.get("episode_success", 0) >= 0.9 for row in rows(out)):
                    own.stop()

            if not out.exists():
                a3c.train(
                    a3c.Config(preset="floor-plans", out=out, seed=seed, init_from=start, **settings), stop
                )
            reached = [row["frames"] for row in rows(out) if row.get("episode_success", 0) >= 0.9]
            counts.append(f"{reached[0]:,}" if reached else f"over {settings['frames']:,}")
        print_row(label, ", ".join(counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path, help="a folder with ALFRED's FloorPlanN-layout.npy")
    parser.add_argument("--out", type=Path, default=Path("runs/navigation"), help="runs in it are used again")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for the new room")
    options = parser.parse_args()
    folder = scenes(options, "four", TRAINED)
    first = trained(a3c, options.out / "a3c", scenes=str(folder), workers=2)
    second = trained(ppo, options.out / "ppo", scenes=str(folder), collector="inline")
    print_row("Run", *FIGURES, header=True)
    scores = report("a3c", first)
    report("ppo", second)
    report("a3c, within 100 steps", first, max_episode_steps=100)
    unseen_targets(first, scores, folder)
    print()
    new_room(options, first)


if __name__ == "__main__":
    main()

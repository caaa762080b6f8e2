"""`toolkit video`."""

import ctypes.util
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toolkit.config.fields import Setting
from toolkit.envs.adapters.turns import Turns
from toolkit.envs.batch import EnvBatch
from toolkit.errors import InputError, missing_extra, notice, printable, require_extra
from toolkit.experiments.outputs import output_draft, output_file
from toolkit.models import Agent
from toolkit.parallel.isolation import env_code, process_kept
from toolkit.parallel.seeds import Stream, derive_seed
from toolkit.parallel.watchdog import beat
from toolkit.run.evaluation import STEP_LIMIT
from toolkit.run.loading import open_to_play, with_own_code
from toolkit.run.threads import torch_threads
from toolkit.store.folder import open_checkpoint

_SHORTEST_SIDE, _MOST_GIF_FRAMES, _MOST_GIF_FPS, _SHOWN_STEPS = 256, 3_000, 50, 60


def record_video(
    run: str | Path,
    to: str | Path = "video.mp4",
    *,
    episodes: int = 1,
    seed: int = 0,
    sample: bool | None = None,
    fps: float | None = None,
    checkpoint: Literal["last", "best"] = "last",
    trust_code: bool = False,
    **changes: Any,
) -> Path:
    """Record a stored policy to an `.mp4` or `.gif` file, with no display.

    `changes` are the env and network keywords of `evaluate`. With the same `seed` and greedy actions, the
    episodes are the first that `evaluate` plays.
    """
    path = output_file(to, (".mp4", ".gif"))
    episodes = Setting("episodes", int, None, least=1, most=10_000).check(episodes)
    fps = Setting("fps", float | None, None, least=0.1, most=1000).check(fps)
    if is_mp4 := path.suffix.lower() == ".mp4":
        require_extra("MP4 video", "video", "av")
    _need_no_display()
    stored = open_checkpoint(run, checkpoint)
    unset = dict.fromkeys(("env", "env_kwargs", "reset_kwargs", "wrappers", "network", "encoder"))
    changes, trust_code = with_own_code(run, unset | changes, trust_code)
    model, source, settings = open_to_play(stored, run, changes | {"seed": seed}, "cpu", trust_code)
    seeds = [derive_seed(settings["seed"], Stream.EVALUATION, index) for index in range(episodes)]
    generator = np.random.default_rng(derive_seed(settings["seed"], Stream.EVALUATION_ACTIONS))
    sample = model.samples if sample is None else sample
    with (
        output_draft(path) as draft,
        process_kept(),
        env_code("The env", settings["env_timeout"]),
        torch_threads(1),
        closing(EnvBatch(source.for_rendering(), seeds[:1])) as envs,
    ):
        frames = _play(model, envs, seeds, source.step_limit or STEP_LIMIT, generator if sample else None)
        write = _write_mp4 if is_mp4 else _write_gif
        write(
            _one_size(frames),
            draft,
            fps or envs.single(0).metadata.get("render_fps") or (1 if source.game else 10),
        )
    return path


def _need_no_display() -> None:
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        # MuJoCo reads this when it is imported, and fails there if the library is missing.
        for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)


def _play(
    model: Agent, envs: EnvBatch, seeds: list[int], limit: int, generator: np.random.Generator | None
) -> Iterator[Image.Image]:
    camera = _Camera(envs)
    for number, seed in enumerate(seeds, 1):
        if number > 1:
            envs.reset({0: seed})
        actor = model.acting(1)
        yield camera.picture()
        for _ in range(limit):
            step = envs.step(actor.play(envs.observations, generator, envs.is_init), reset=False)
            beat()
            yield camera.picture()
            if step.terminated[0] or step.truncated[0]:
                break
        if isinstance(game := envs.unwrapped()[0], Turns):
            returns = (f"{name} {paid:g}" for name, paid in zip(game.spaces.seats, game.returns, strict=True))
            notice(f"Game {number}: {', '.join(returns)}")
        else:
            notice("Episode {}: return {return:.4g} in {length} steps".format(number, **envs.episode(0, {})))


class _Camera:
    """The env's own picture, or else one of its observations."""

    def __init__(self, envs: EnvBatch) -> None:
        self._envs, env = envs, envs.single(0)
        self._recent: deque[np.ndarray] = deque(maxlen=_SHOWN_STEPS)
        self._render = getattr(env.unwrapped, "draw_frame", env.render if env.render_mode else None)
        if self._render is None and isinstance(game := env.unwrapped, Turns):
            self._render = lambda: _written(game.text(0, shows_all=True))
        if self._render is None:
            notice("This env does not render to rgb_array, so the video shows its observations.")

    def picture(self) -> Image.Image:
        if self._render is None:
            return self._observations()
        try:
            pixels = np.asarray(self._render())
        except gymnasium.error.DependencyNotInstalled:
            raise missing_extra("Drawing this env", "video") from None
        except Exception as error:
            if "mujoco" not in type(self._envs.single(0).unwrapped).__module__:
                raise
            raise InputError(
                f"MuJoCo cannot draw here ({error}). Install OSMesa (Debian's libosmesa6), or set MUJOCO_GL."
            ) from error
        if pixels.dtype.kind == "f" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = (255 * pixels).round().astype(np.uint8)
        if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
            raise InputError("The env's render() must return a uint8 array of shape (height, width, 3).")
        return Image.fromarray(pixels).convert("RGB")

    def _observations(self) -> Image.Image:
        from matplotlib import colormaps

        envs = self._envs
        for leaf in envs.spaces.leaves:
            if leaf.kind == "image":
                pixels = envs.observations[leaf.key][0]
                if pixels.ndim > 2 and pixels.shape[-1] < pixels.shape[-3]:
                    pixels = np.moveaxis(pixels, -1, -3)
                is_colour = pixels.ndim > 2 and pixels.shape[-3] == 3
                planes = pixels.reshape(-1, *pixels.shape[-2:])  # of a stack, the newest are last
                return Image.fromarray(np.dstack(planes[-3:] if is_colour else [planes[-1]] * 3))
        if not envs.lengths[0]:
            self._recent.clear()
        self._recent.append(np.concatenate([envs.observations[x.key].ravel() for x in envs.spaces.leaves]))
        values = np.array(self._recent, float).T
        values = np.pad(values, ((0, 0), (0, _SHOWN_STEPS - len(self._recent))))
        colours = colormaps["RdBu_r"](
            0.5 + 0.5 * values / (abs(values).max(1, keepdims=True) + 1e-9), bytes=True
        )
        picture = Image.new("RGB", (480, 300), "white")
        picture.paste(Image.fromarray(colours[..., :3]).resize((480, 270), Image.Resampling.NEAREST), (0, 30))
        caption = "Step {length}, return {return:.4g}. One row for each feature.".format(
            **envs.episode(0, {})
        )
        ImageDraw.Draw(picture).text((8, 6), caption, "black", font_size=15)
        return picture


def _written(text: str) -> Image.Image:
    from matplotlib import font_manager

    picture, file = Image.new("RGB", (640, 480), "white"), font_manager.findfont("DejaVu Sans Mono")
    lines = text.rstrip().split("\n")
    size = max(8, int(min(64, 1_000 / (1 + max(map(len, lines))), 340 / len(lines))))
    font = ImageFont.truetype(file, size)
    ImageDraw.Draw(picture).multiline_text((16, 16), "\n".join(map(printable, lines)), "black", font)
    return picture


def _one_size(frames: Iterator[Image.Image]) -> Iterator[Image.Image]:
    """Small pictures are enlarged. Sides are even, as H.264 needs."""
    first = next(frames)
    zoom = -(-_SHORTEST_SIDE // min(first.size))
    width, height = (side * zoom + side * zoom % 2 for side in first.size)
    for frame in itertools.chain([first], frames):
        yield frame.resize((width, height), Image.Resampling.NEAREST)


def _write_mp4(frames: Iterator[Image.Image], path: Path, fps: float) -> None:
    import av

    first = next(frames)
    with open(path, "wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(fps).limit_denominator(100))
        (stream.width, stream.height), stream.pix_fmt = first.size, "yuv420p"
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def _write_gif(frames: Iterator[Image.Image], path: Path, fps: float) -> None:
    stride = int(np.ceil(fps / _MOST_GIF_FPS))  # viewers slow down a GIF that is faster
    shown = itertools.islice(frames, 0, None, stride)
    kept = [f.quantize(method=Image.Quantize.FASTOCTREE) for f in itertools.islice(shown, _MOST_GIF_FRAMES)]
    if next(shown, None) is not None:
        notice(f"warning: the GIF stops at {_MOST_GIF_FRAMES:,} frames. An .mp4 has no limit.")
    kept[0].save(path, "GIF", save_all=True, append_images=kept[1:], duration=1000 * stride / fps, loop=0)

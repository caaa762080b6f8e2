"""`toolkit export`."""

import importlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict

from toolkit.config.fields import Setting
from toolkit.errors import InputError, require_extra
from toolkit.experiments.export_facts import facts_of
from toolkit.experiments.outputs import output_draft, output_file
from toolkit.experiments.tables import aligned
from toolkit.graphs import unchecked_distributions
from toolkit.models import Agent, Players
from toolkit.models.actor import Actor
from toolkit.models.deployed import Deployed, action_name
from toolkit.models.policy import normalized_arrays
from toolkit.run.loading import require_no_seat, stored_model, stored_normalizers, with_own_code
from toolkit.spaces import MASK, Arrays, Leaf
from toolkit.store.folder import open_checkpoint

_BATCH_SIZES, _STEPS, _TOLERANCE = (1, 2, 29), 4, 1e-4
_OPSET = 20  # so that a newer torch does not ask more of a runtime
Runner = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Exported:
    """The file, the (shape, dtype) of one row of each input and output, and how many rows were checked."""

    path: Path
    inputs: dict[str, tuple[tuple[int, ...], str]]
    outputs: dict[str, tuple[tuple[int, ...], str]]
    checked: int

    def __str__(self) -> str:
        rows = [
            [side, name, dtype, f"({', '.join(map(str, ['batch', *shape]))})"]
            for side, tensors in (("in", self.inputs), ("out", self.outputs))
            for name, (shape, dtype) in tensors.items()
        ]
        kind = f" (opset {_OPSET})" if self.path.suffix.lower() == ".onnx" else ""
        return f"{self.path}{kind} agrees with the policy on {self.checked} observations.\n{aligned(rows)}"


def export(
    run: str | Path,
    to: str | Path,
    *,
    checkpoint: Literal["last", "best"] = "last",
    network: str | Callable[..., Any] | None = None,
    encoder: str | Callable[..., Any] | None = None,
    trust_code: bool = False,
    also: Sequence[Literal["value", "probabilities"]] = (),
    sample: bool | None = None,
    seat: str | int | None = None,
) -> Exported:
    """Write a run's policy as ONNX (`.onnx`) or a `torch.export` program (`.pt2`).

    The file takes a batch of raw observations, with any mask and recurrent state, and gives legal actions.
    `also` names more outputs. It is loaded and compared with the policy, and is not kept if they differ.

    It is greedy, unless `sample` is set or it plays a game with hidden information. One that samples also
    gives its `probabilities`. In a game whose seats have their own policies, `seat` says whose to write.
    """
    path = output_file(to, (".onnx", ".pt2"))
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported
    if is_onnx := path.suffix.lower() == ".onnx":
        require_extra("ONNX export", "export", "onnx", "onnxscript", "onnxruntime")
        for name in (
            "onnx",
            "onnxscript",
            "onnxruntime",
        ):  # so that a broken one is not blamed on the network
            importlib.import_module(name)
    code, trust_code = with_own_code(run, {"network": network, "encoder": encoder}, trust_code)
    stored = open_checkpoint(run, checkpoint)
    agent = stored_model(stored, run, "cpu", code, trust_code)
    policy = _of_seat(agent, seat).deployed().eval()
    policy.samples = agent.samples if sample is None else sample
    if policy.samples and not isinstance(policy.agent.spaces.action_space, Discrete):
        raise InputError("An exported file can sample only a Discrete action. Leave out --sample.")
    policy.normalizers = stored_normalizers(stored)
    kind = tuple[Literal["value", "probabilities"], ...]
    policy.also = tuple(
        dict.fromkeys([*Setting("with", kind, ()).check(also), *["probabilities"] * policy.samples])
    )
    generator = np.random.default_rng(0)
    inputs = _random_inputs(policy, 3, generator)
    with output_draft(path) as draft:
        with torch.no_grad(), _quiet(), unchecked_distributions():
            names = list(policy(_tensors(inputs)))
            try:
                shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
                with mock.patch.object(TensorDict, "reshape", _reshape):
                    program = torch.export.export(policy, (_tensors(inputs),), dynamic_shapes=(shapes,))
                runner = (_write_onnx if is_onnx else _write_program)(
                    program, list(inputs), names, draft, facts_of(stored, policy, _OPSET if is_onnx else None)
                )
            except OSError:
                raise
            except Exception as error:
                cause = str(error).strip().splitlines()[0][:200]
                raise InputError(
                    f"This network cannot be exported: {cause}\nUse tensor operations only, with no "
                    "branch on a tensor's values, or deploy it with toolkit.load_policy."
                ) from error
        checked = sum(_check(policy, runner, size, generator) for size in _BATCH_SIZES)
        return Exported(path, _layout(inputs), _layout(runner(inputs)), checked)


def _of_seat(agent: Agent, seat: str | int | None) -> Agent:
    if not isinstance(agent, Players):
        require_no_seat(seat)
        return agent
    if seat is None and len(agent.policies) > 1:
        raise InputError(
            f"The seats have their own policies. Name one with --seat: {', '.join(agent.spaces.seats)}."
        )
    return agent.policy_of(seat or 0)


def _reshape(data: TensorDict, *shape: Any) -> TensorDict:
    """TensorDict's own, which TorchRL's recurrent modules call, would fix the size of the batch."""
    sizes = torch.empty(data.batch_size).reshape(*shape).shape
    return data.apply(lambda own: own.reshape(*sizes, *own.shape[data.ndim :]), batch_size=sizes)


def _write_onnx(
    program: Any, inputs: list[str], outputs: list[str], path: Path, facts: dict[str, str]
) -> Runner:
    import onnxruntime

    converted = torch.onnx.export(
        program, input_names=inputs, output_names=outputs, opset_version=_OPSET, verbose=False
    )
    assert converted is not None
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    converted.model.metadata_props.update(facts)
    converted.save(path, external_data=False)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda arrays: dict(zip(outputs, session.run(outputs, arrays), strict=True))


def _write_program(
    program: Any, inputs: list[str], outputs: list[str], path: Path, facts: dict[str, str]
) -> Runner:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has the paths of this machine
    torch.export.save(program, path, extra_files=facts)
    module = torch.export.load(path).module()
    return lambda arrays: {name: out.numpy(force=True) for name, out in module(_tensors(arrays)).items()}


def _check(policy: Deployed, runner: Runner, size: int, generator: np.random.Generator) -> int:
    """Plays both side by side, each with its own recurrent state. Returns how many rows it compared."""
    spaces, acting, checked = policy.agent.spaces, Actor(policy.agent, size), 0
    carried: Arrays = {}
    for _ in range(_STEPS):
        inputs = _random_inputs(policy, size, generator)
        typed = spaces.empty_observations(size)
        typed |= {key: inputs[key].astype(array.dtype) for key, array in typed.items() if key in inputs}
        decision, got = (
            acting.act(normalized_arrays(typed, policy.normalizers), None),
            runner(inputs | carried),
        )
        expected = {action_name(p): v for p, v in spaces.action_columns(decision["action"]).items()}
        if policy.samples:  # any action with a chance is right
            picked = got["action"] - spaces.action_space.start  # type: ignore[attr-defined]
            is_possible = got["probabilities"][np.arange(size), picked] > 0
            expected["action"] = np.where(is_possible, got["action"], expected["action"])
        if policy.also:
            plain = policy(_tensors(inputs | carried))
            expected |= {name: plain[name].numpy(force=True) for name in policy.also}
        if policy.agent.state_size:
            carried, expected["next_state"] = {"state": got["next_state"]}, acting.state
        scores = decision.get("outputs")
        clear = np.ones(size, bool) if scores is None else _has_no_tie(scores, spaces.choices)
        for name, values in expected.items():
            if not np.allclose(got[name][clear], np.asarray(values)[clear], _TOLERANCE, _TOLERANCE):
                raise RuntimeError(
                    f"The exported {name} differs from the policy's at batch size {size}, so no file was "
                    "written. The network may be random, or keep state in Python."
                )
        checked += int(clear.sum())
    return checked


def _has_no_tie(outputs: np.ndarray, choices: list[int]) -> np.ndarray:
    """Between two equal logits, rounding decides."""
    clear = np.ones(len(outputs), bool)
    for logits in np.split(outputs, np.cumsum(choices, dtype=int), 1)[:-1]:
        clear &= (logits > logits.max(1, keepdims=True) - 1e-5 * (1 + abs(logits.max(1, keepdims=True)))).sum(
            1
        ) == 1
    return clear


def _random_inputs(policy: Deployed, size: int, generator: np.random.Generator) -> Arrays:
    spaces = policy.agent.spaces
    inputs = {leaf.key: _random_values(leaf, size, generator) for leaf in policy.leaves}
    if spaces.masked:
        draws = [generator.random((size, count)) for count in spaces.choices]
        inputs[MASK] = np.concatenate([draw >= draw.max(1, keepdims=True) / 2 for draw in draws], 1)
    if policy.agent.state_size:
        inputs["state"] = np.zeros((size, policy.agent.state_size), np.float32)
    return inputs


def _random_values(leaf: Leaf, size: int, generator: np.random.Generator) -> np.ndarray:
    space = leaf.space
    if space.dtype.kind == "f":  # at several scales, because wide bounds alone would saturate the network
        scales = 10 ** generator.uniform(-2, 1, (size, *[1] * len(leaf.shape)))
        values = scales * generator.standard_normal((size, *leaf.shape))
        return values.clip(space.low, space.high).astype(space.dtype)
    space.seed(int(generator.integers(2**31)))
    return np.array([space.sample() for _ in range(size)], space.dtype)


def _tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _layout(arrays: Arrays) -> dict[str, tuple[tuple[int, ...], str]]:
    return {name: (array.shape[1:], array.dtype.name) for name, array in arrays.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of packages and operators that no policy uses."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

"""Opening what an earlier release stored. No other code knows an old checkpoint's layout."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.config.groups import EnvSettings
from toolkit.config.learning_groups import NetworkSettings, NormalizerSettings
from toolkit.config.older import upgraded
from toolkit.config.toml import to_stored
from toolkit.spaces import Leaf, Spaces
from toolkit.spaces.joint import STATE, TeamSpaces
from toolkit.spaces.layout import ACHIEVED, DESIRED, has_key

# Entries that format 1 gained over time, with the value that their absence stood for.
_LATER_ENTRIES: dict[str, Any] = {
    "tracked": {},
    "positions": {},
    "env_changes": {},
    "pages": [],
    "recipe_file": None,
    "card_generator": None,
    "wall_s": 0.0,
    "best_return": None,
    "best_figure": None,
    "eval_return": None,
    "owed_since": None,
    "evaluation_waits": False,
}
_OLD_MOMENTS = re.compile(
    r"(?P<owner>(.*\.)?)"
    r"(network\.(?P<encoder>encoder|critic_encoder)\.(convolutions\.(?P<image>\d+)\.)?moments"
    r"|standardizer\.moments\.(?P<vector>\d+)"
    r"|(?P<returns>return_moments))"
    r"\.(?P<field>count|mean|variance|shift|scale)"
)


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint in the present layout. Its `format_version` still says what it was written in."""
    new = _from_format_1(checkpoint) if checkpoint["format_version"] == 1 else checkpoint
    return {"starts": [], "probe": {}, "columns": {}, "random_play": None, "eval_keeps_limits": True} | new


def migrate_folder(folder: Path, format_version: int) -> None:
    """Before a run goes on in it. At first a run did not list its TensorBoard files, and all were its own."""
    listing = folder / "tensorboard-files"
    if (
        format_version == 1
        and not listing.exists()
        and (files := list(folder.glob("tensorboard/events.out.*")))
    ):
        listing.write_text("\n".join(file.name for file in files))


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    new = _LATER_ENTRIES | old
    config = upgraded(EnvSettings, {"eval_env": to_stored(None), "eval_env_kwargs": {}} | old["config"])
    new["config"] = {name: to_stored(None) if value is None else value for name, value in config.items()}
    model = new["model"] = _described(old["model"])
    new["model_state_dict"] = _with_one_normalizer(old["model_state_dict"], model)
    new["tracked"] = {name: _tracked(name, state, new) for name, state in new["tracked"].items()}
    if "as_made" not in old:  # only the rate is known to have followed its setting
        groups = old["optimizer_state_dict"].get("param_groups", [])
        new["as_made"] = {f"/learner/param_groups/{i}/lr": float(own["lr"]) for i, own in enumerate(groups)}
    return new


def _described(old: dict[str, Any]) -> dict[str, Any]:
    model: dict[str, Any] = {"kind": "actor-critic"} | old
    if "spaces" in model:
        model["spaces"] = _spaces(model["spaces"])
    if model["kind"] == "tensordict":
        shape = {"normalize": model.pop("normalize", False), "normalize_rewards": False}
        model["architecture"] = upgraded(NormalizerSettings, shape)
    elif "architecture" in model:
        shape = model["architecture"] = upgraded(NetworkSettings, model["architecture"])
        shape["normalize_rewards"] = shape["normalize"] and shape.get("normalize_rewards", True)
    return model


def _spaces(described: Any) -> Any:
    if isinstance(described, list):
        return [_spaces(part) for part in described]
    if not isinstance(described, dict):
        return described
    new = {key: _spaces(part) for key, part in described.items()}
    if new.get("type") == "Discrete":
        new.setdefault("dtype", "int64")
    if "ignore_keys" in new and "masked" in new:
        new.setdefault("own_keys", False)
    return new


def _tracked(name: str, state: Any, checkpoint: dict[str, Any]) -> Any:
    if not isinstance(state, dict):
        return state
    if name == "metrics":
        recent = state.get("recent_return")
        latest = [{"return": own} for own in state.get("latest", [])]
        return {"recent_return": recent, "steady_return": recent} | state | {"latest": latest}
    if state.keys() == {"rows", "written"}:  # a `ReplayMemory`
        return state | {"shape": [checkpoint["config"]["steps"]]}
    if state.keys() >= {"pages", "draws", "owed"}:  # a `Replay`
        return {"at_goal": {}, "sums": {}} | state
    return _with_one_normalizer(state, checkpoint["model"])  # a loss or a copy may hold the model


def _with_one_normalizer(weights: dict[Any, Any], model: Mapping[str, Any]) -> dict[Any, Any]:
    """Statistics were kept by each encoder, for all its vectors as one. Now each leaf has its own."""
    new = weights.copy()
    if hasattr(weights, "_metadata"):
        vars(new)["_metadata"] = weights._metadata
    for name, values in weights.items():
        if not (old := _OLD_MOMENTS.fullmatch(str(name))):
            continue
        del new[name]
        if old["returns"]:
            new[f"{old['owner']}normalizer.return_moments.{old['field']}"] = values
            continue
        start = 0
        for leaf in _leaves_of(old, model):
            end = start + math.prod(leaf.shape)
            own = values[start:end] if values.ndim else values
            new[f"{old['owner']}normalizer.moments.{leaf.module_name}.{old['field']}"] = own.clone()
            start = end
    return new


def _leaves_of(old: re.Match[str], model: Mapping[str, Any]) -> Iterator[Leaf]:
    """Those whose statistics lay side by side under an old name."""
    shape = model["architecture"]
    spaces, critic_keys = _spaces_of(old["owner"], model)
    if old["vector"]:
        by_key = dict(zip(spaces.keys, spaces.leaves, strict=True))
        leaf = [x for x in spaces.leaves if x.kind == "vector"][int(old["vector"])]
        is_borrowed = (
            leaf is by_key.get(DESIRED) and ACHIEVED in by_key and by_key[ACHIEVED].shape == leaf.shape
        )
        if not is_borrowed:
            yield leaf
        return
    private = spaces.leaves_under(critic_keys, "--critic-keys")
    leaves = private if old["encoder"] == "critic_encoder" else [x for x in spaces.leaves if x not in private]
    if shape.get("network") == "siamese":
        yield from (x for x in leaves if x.key == "observation/history")
    elif old["image"]:
        yield [x for x in leaves if x.kind == "image"][int(old["image"])]
    else:
        yield from (x for x in leaves if x.kind == "vector")


def _spaces_of(owner: str, model: Mapping[str, Any]) -> tuple[Spaces, list[str]]:
    """The spaces of the network whose names begin with `owner`, and the keys that only its critic sees."""
    keys = list(model["architecture"].get("critic_keys", []))
    if model["kind"] != "team":
        return Spaces.from_description(model["spaces"]), keys
    team = TeamSpaces.from_description(model["spaces"])
    firsts = [names[0] for names in team.groups.values()] if model["share"] else list(team.agents)
    member = re.search(r"members\.(\d+)\.", owner)
    own = team.agents[firsts[int(member[1]) if member else 0]]
    keys = [key for key in keys if has_key(own.observation_space, key)]
    state = [leaf for leaf in team.leaves if leaf.path[:2] == STATE and model["central"]]
    if state:
        keys.append("/".join(STATE))
    return own.with_leaves([*own.leaves, *state]), keys

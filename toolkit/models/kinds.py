"""Building an agent again from what its `describe` gave."""

import re
from collections.abc import Mapping
from typing import Any

from toolkit.config.base import require_trust
from toolkit.config.toml import is_placeholder
from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Agent
from toolkit.models.games.players import Players
from toolkit.models.teams.team import Team
from toolkit.models.tensordict_agent import TensorDictAgent

_KINDS: dict[Any, Any] = {
    "actor-critic": ActorCritic,
    "team": Team,
    "players": Players,
    "tensordict": TensorDictAgent,
}
_OUR_OWN = re.compile(r"toolkit\.recipes\.[a-z]\w*:make_policy")


def rebuilt_agent(description: dict[str, Any], code: Mapping[str, Any], trust_code: bool) -> Agent:
    """`code` is the `network` or `encoder` that the user gave, in place of those that it names."""
    kind = description.get("kind")
    if kind not in _KINDS:
        raise InputError(f"This run's agent is of a kind, {kind!r}, that only its script can open.")
    require_trust(description["architecture"], code, trust_code)
    if kind == "tensordict" and not _OUR_OWN.fullmatch(description["network"]):
        require_trust(description, code, trust_code)
    return _KINDS[kind].from_description(description, **code)


def has_users_code(description: Mapping[str, Any]) -> bool:
    shape = description.get("architecture", {})
    names = [str(own) for own in (description.get("network"), shape.get("network"), shape.get("encoder"))]
    return any(is_placeholder(name) or (":" in name and not _OUR_OWN.fullmatch(name)) for name in names)


def unread_keys(description: Mapping[str, Any]) -> tuple[str, ...]:
    """Observation keys whose spaces may differ from those that it was trained on."""
    return () if description.get("architecture", {}).get("scene_heads", True) else ("observation/scene",)

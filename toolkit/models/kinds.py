"""Building an agent again from what its `describe` gave."""

import re
from collections.abc import Mapping
from typing import Any

from toolkit.config.base import require_trust
from toolkit.errors import InputError
from toolkit.models.actor_critic import ActorCritic
from toolkit.models.agent import Agent
from toolkit.models.team import Team
from toolkit.models.tensordict_agent import TensorDictAgent

_OUR_OWN = re.compile(r"toolkit\.recipes\.[a-z]\w*:make_policy")


def rebuilt_agent(description: dict[str, Any], code: Mapping[str, Any], trust_code: bool) -> Agent:
    """`code` is the `network` or `encoder` that the user gave, in place of those that it names."""
    if description.get("kind") in (None, "team"):
        require_trust(description["architecture"], code, trust_code)
        return (Team if "kind" in description else ActorCritic).from_description(description, **code)
    if description["kind"] != "tensordict":
        raise InputError(
            f"This run's agent is of a kind, {description['kind']!r}, that only its script can open."
        )
    require_trust(description, code, trust_code or bool(_OUR_OWN.fullmatch(description["network"])))
    return TensorDictAgent.from_description(description, code.get("network"))


def unread_keys(description: Mapping[str, Any]) -> tuple[str, ...]:
    """Observation keys whose spaces may differ from those that it was trained on."""
    return () if description.get("architecture", {}).get("scene_heads", True) else ("observation/scene",)

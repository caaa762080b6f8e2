"""What the settings of a run from an earlier release mean now. `store/migrations.py` has its checkpoints."""

from collections.abc import Mapping
from typing import Any

from toolkit.config.fields import settings_of

# A run stores every setting, and no user would type all of these.
_IN_EVERY_RUN = {"reset_kwargs", "ignore_keys", "eval_max_episode_steps", "log_std_scale", "env_timeout"}
_IN_EVERY_AGENT_RUN = _IN_EVERY_RUN - {"log_std_scale"} | {"eval_env_kwargs", "worker_restarts", "pin_cpus"}


def is_from_a_run(values: Mapping[str, Any]) -> bool:
    """Whether a config file is one that a run wrote, wherever it has been copied to."""
    has_all = values.keys() >= _IN_EVERY_RUN or values.keys() >= _IN_EVERY_AGENT_RUN
    return has_all and values.get("preset") == "none"


def is_from_an_earlier_release(stored: Mapping[str, Any]) -> bool:
    return "info_keys" not in stored


def upgraded(config_class: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with the values that it had for those which did not exist yet."""
    declared = settings_of(config_class)
    values = {name: own.before for name, own in declared.items() if own.before is not None}
    values.update(stored)
    if is_from_an_earlier_release(stored) and "frame_size" in stored and not stored.get("atari"):
        values["frame_size"] = None  # it shrank only Atari's frames
    return values


def lends_network(stored: Mapping[str, Any]) -> bool:
    """Whether a run that starts from this one takes its network settings."""
    # In format 1, only `bc` and its copies had both.
    was_a_clone = {"data", "validation"} <= stored.keys() and is_from_an_earlier_release(stored)
    return bool(stored.get("lends_network", was_a_clone))

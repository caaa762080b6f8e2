"""Writes docs/api.md and docs/settings.md from the code. `make pages` runs it."""

import ast
import importlib
import inspect
import re
import textwrap
import types
import typing
from pathlib import Path

from tests.release.surface import PACKAGES, RETURNED, find
from toolkit.cli.recipes import recipe_sources
from toolkit.config.fields import flag, settings_of
from toolkit.config.flags import shown_default, value_form

DOCS = Path(__file__).parent.parent / "docs"
API = """# API reference

The public names are each recipe's `Config` and `train`, and those on this page. They fall under
[the promises](compatibility.md), and all else may change. `make pages` writes this page from the docstrings.
"""
SETTINGS = """# Settings

Each is a flag, a key of a config file and a keyword of `Config`. [Reference](reference.md#settings) says how
they combine. A preset may give other values than these defaults. Those marked ↻ may change on resume.
`make pages` writes this page from the settings themselves.
"""
# The page shows only these members of a class, and `()` is its constructor. What it shows is a promise.
SHOWN = {
    "RunConfig": "from_file",
    "CollectorConfig": "acts_ahead",
    "OffPolicyConfig": "random_frames",
    "Run": "() frames epochs progress recent_return recent_figures evaluation set_env stop make_model "
    "make_team make_players make_agent read_log track log batches",
    "Hogwild": "() update_weights",
    "HogwildWorker": "frames progress log batches",
    "EnvSource": "() from_settings make",
    "BatchedEnv": "()",
    "PicturePolicy": "() reset act",
    "PlainEnv": "()",
    "ActorCritic": "from_config actor critic log_prob_of",
    "Agent": "observe scale_rewards unscale_value",
    "TensorDictAgent": "critic_spaces exploring normalized",
    "Team": "policies split",
    "GameConfig": "is_hidden",
    "Players": "policies rivals split",
    "Pool": "() add next_rival add_to_mean become_mean",
    "EpsilonGreedy": "()",
    "LastingNoise": "()",
    "Features": "()",
    "WithinBounds": "()",
    "Policy": "reset act act_batch probabilities value",
    "Spaces": "keys width bounds options has_images action_spec",
    "Collector": "start collect update_weights close",
    "Decisions": "()",
    "Rounds": "()",
    "PPOSettings": "loss_options clip_at",
    "Learner": "() compiled schedule samples step gradient apply",
    "Update": "() compiled __call__ backward",
    "Replay": "() frames extend samples sample",
    "ReplayMemory": "() frames extend sample",
    "Ranks": "sum mean gather",
}
WITH_ATTRIBUTES = (
    "Result",
    "Run",
    "Collected",
    "Ranks",
    "Sweep",
    "Comparison",
    "Diagnosis",
    "Exported",
    "Match",
)


def signature(name, function):
    [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    parts = ast.unparse(node.args)
    if len(name + parts + result) > 100:
        parts = "\n    " + re.sub(r", (?=\*|\w+: )", ",\n    ", parts) + ",\n"
    return f"```python\n{name}({parts}){result}\n```"


def prose(thing):
    text = inspect.getdoc(thing) or ""
    text = re.sub(r"(?m)^(Args|Attributes):$\n", "", text)
    return re.sub(r"(?m)^    (\*{0,2}\w+): ", r"- `\1`: ", text)


def class_blocks(name, kind):
    shown = SHOWN.get(name, "").split()
    if "()" in shown:
        yield signature(name, kind.__init__)
    own = vars(kind).get("__doc__") or ""  # a config's `__doc__` also lists its settings
    yield prose(types.SimpleNamespace(__doc__=own)) if not own.startswith(f"{name}(") else ""
    if hasattr(kind, "from_file") or name.endswith("Settings"):
        yield "Its keywords are [settings](settings.md)."
    elif name in WITH_ATTRIBUTES:
        fields = [field for field in vars(kind)["__annotations__"] if not field.startswith("_")]
        yield "Attributes: " + ", ".join(f"`{field}`" for field in fields) + "."
    for member in shown:
        if member == "()":
            continue
        value = inspect.getattr_static(kind, member)
        value = getattr(value, "__func__", value)
        if isinstance(value, property):
            yield f"`{name}.{member}`" + (f": {prose(value)}" if value.__doc__ else "")
        else:
            yield signature(f"{name}.{member}", inspect.unwrap(value))
            yield prose(value) if value.__doc__ else ""


def api_blocks():
    yield API.strip()
    modules = [importlib.import_module(f"toolkit{package}") for package in PACKAGES]
    sections = {f"`{m.__name__}`": [f"{m.__name__}.{name}" for name in m.__all__] for m in modules}
    for title, paths in (sections | {"What the experiment functions return": RETURNED}).items():
        yield f"## {title}"
        for path in paths:
            name, thing = path.rpartition(".")[2], find(path)
            yield f"### `{name}`"
            if inspect.isclass(thing):
                yield from class_blocks(name, thing)
            elif inspect.isfunction(thing):
                yield from (signature(name, thing), prose(thing))
            else:
                choices = typing.get_args(thing) if typing.get_origin(thing) is typing.Literal else ()
                listed = ": " + ", ".join(f"`{choice}`" for choice in choices) if choices else ""
                yield (
                    "A function that takes the `Run`."
                    if name == "EachBatch"
                    else f"The type of a setting, for a `Config` that changes its default{listed}."
                )


def settings_blocks():
    yield SETTINGS.strip()
    recipes = {
        r: settings_of(importlib.import_module(f"toolkit.recipes.{r}").Config) for r in recipe_sources()
    }
    groups = {}
    for recipe, settings in sorted(recipes.items(), key=lambda pair: pair[0] != "ppo"):
        for setting in (own for own in settings.values() if not own.is_hidden):
            group = f"Algorithm: {recipe}" if setting.group == "Algorithm" else setting.group
            groups.setdefault(group, {}).setdefault(setting.name, {})[recipe] = setting
    for group, settings in sorted(groups.items(), key=lambda pair: pair[0].startswith("Algorithm")):
        users = sorted({recipe for by_recipe in settings.values() for recipe in by_recipe})
        yield f"## {group}"
        if len(users) < len(recipes) and not group.startswith("Algorithm"):
            yield "In " + ", ".join(f"`{recipe}`" for recipe in users) + "."
        rows = ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for name, by_recipe in settings.items():
            first = next(iter(by_recipe.values()))
            defaults = [shown_default(first)] + [
                f"`{recipe}` {shown_default(own)}"
                for recipe, own in by_recipe.items()
                if own.default != first.default
            ]
            form = f"{flag(name)} {value_form(first.type)}".strip().replace("|", r"\|")
            having = [r for r in recipes if name in recipes[r] and not recipes[r][name].is_hidden]
            lacking = [recipe for recipe in users if recipe not in having]
            words, named = ("Not", lacking) if len(lacking) < len(having) else ("Only", having)
            only = f" {words} in {', '.join(named)}." if lacking else ""
            meaning = f"{first.help}{only}{ranges(by_recipe)}"
            rows.append(f"| `{form}`{' ↻' * first.changeable} | {'; '.join(defaults)} | {meaning} |")
        yield "\n".join(rows)


def ranges(by_recipe):
    found = {}
    for recipe, own in by_recipe.items():
        text = own.search if isinstance(own.search, str) else ",".join(map(str, own.search or ()))
        found.setdefault(text, recipe)
    kinds = enumerate(found.items())
    words = [f"`{text}`" + f" in `{recipe}`" * bool(i) for i, (text, recipe) in kinds if text]
    return f" Its range for `--search` is {', or '.join(words)}." if words else ""


def pages():
    blocks = {"api.md": api_blocks(), "settings.md": settings_blocks()}
    return {DOCS / name: "\n\n".join(filter(None, parts)) + "\n" for name, parts in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")

"""One HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence
from html import escape

Table = Sequence[Sequence[str]]
_TEXT_COLUMNS = ("Group", "Run", "Status", "Method", "A run of", "Across tasks, a run of", "beats one of")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Comparison of runs</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 56rem; margin: 2rem auto; }
body { padding: 0 1rem; background: white; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
div { overflow-x: auto; } img { width: 100%; }
table { border-collapse: collapse; width: 100%; border-block: 2px solid; font-variant-numeric: tabular-nums; }
th { border-bottom: 1px solid; } th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap; }
.text { text-align: left; white-space: normal; min-width: 5rem; }
.warning { background: #fff6e0; border-left: 4px solid #e69f00; padding: .4rem .8rem; }
.note { color: #555; font-size: .9rem; }
</style>
<h1>Comparison of runs</h1>"""
_METHOD = (
    "The IQM is the mean of the middle half of the scores. Intervals are 95% percentile bootstraps over the "
    "runs of each task. Frames and seconds are medians."
)
_FIGURES = {
    "aggregate": ("Scores across tasks", "Bars are 95% intervals. A smaller gap is better."),
    "profiles": ("Profiles and improvement", "A profile that lies above another is better at every level."),
    "aggregate-curves": (
        "Learning across tasks",
        "Once a line is dotted, runs that have ended keep their value.",
    ),
    "curves": (
        "Learning on each task",
        "Lines are the IQM over runs, in its 95% interval, and dotted once some runs have ended.",
    ),
}


def report_page(
    tables: Mapping[str, Table],
    method: Sequence[str],
    svgs: Mapping[str, bytes],
    runs: Table,
    warnings: Sequence[str],
) -> str:
    parts = [
        _HEAD,
        *(f'<p class="warning">{escape(warning)}</p>' for warning in warnings),
        *(_section(title, table) for title, table in tables.items()),
        f'<p class="note">{escape(" ".join([*method, _METHOD]))}</p>',
        *(_figure(*words, svgs[name]) for name, words in _FIGURES.items() if name in svgs),
        _section("Runs", runs),
    ]
    return "\n".join([*parts, "</html>\n"])


def _figure(title: str, caption: str, svg: bytes) -> str:
    picture = f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
    return f'<h2>{title}</h2>\n{picture}\n<p class="note">{caption}</p>'


def _section(title: str, table: Table) -> str:
    classes = [' class="text"' * (name in _TEXT_COLUMNS) for name in table[0]]
    lines = []
    for number, row in enumerate(table):
        tag = "td" if number else "th"
        cells = (f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(classes, row, strict=True))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join([f"<h2>{escape(title)}</h2>", "<div><table>", *lines, "</table></div>"])

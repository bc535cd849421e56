"""Draws the decode steps of scripts/speed's JSON files as an SVG bar chart of tokens a second."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

# An image cannot know its page's theme, so each colour has to stand out from both white and near black.
INK, BAR_COLOURS = "#768089", ("#2f81f7", "#d9730d")
WIDTH, BARS_LEFT, BAR_LENGTH = 760, 100, 400
LINE, BAR, GAP = 24, 13, 7


@dataclass(frozen=True)
class Rate:
    """In tokens a second."""

    measured: float
    memory_bound: float


@dataclass(frozen=True)
class Report:
    server: str
    card: str
    rates: dict[str, dict[int, Rate]]  # by model, then by streams


def read_report(path: Path) -> Report:
    saved = json.loads(path.read_text())
    rates: dict[str, dict[int, Rate]] = {}
    for row in saved["rows"]:
        if step := re.fullmatch(r"step of (\d+)", row["work"]):
            streams = int(step[1])
            rate = Rate(1000 * streams / row["measured"], 1000 * streams / row["memory_floor"])
            rates.setdefault(row["model"], {})[streams] = rate
    return Report(saved["server"], saved["card"], rates)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, attributes: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {attributes}/>'


def bound_box(x: float, y: float, width: float, height: float) -> str:
    return box(x, y, width, height, f'fill="{INK}" fill-opacity="0.2"')


def legend(names: list[str], y: float) -> Iterator[str]:
    x = 0
    for name, colour in zip(names, BAR_COLOURS, strict=False):
        yield box(x, y - 11, BAR, BAR, f'fill="{colour}"') + text(x + 19, y, name)
        x += 40 + 7 * len(name)
    yield bound_box(x, y - 11, BAR, BAR) + text(x + 19, y, "the most that the memory's bandwidth allows")


def bars(streams: int, rates: list[Rate | None], bound: float, y: float) -> Iterator[str]:
    """A bar's length is its share of the bound, which keeps 1 stream and 256 on one scale."""
    height = BAR * len(rates)
    baseline = y + height / 2 + 4
    yield text(BARS_LEFT - 10, baseline, f"{streams:,} stream{'s' * (streams > 1)}", 'text-anchor="end"')
    yield bound_box(BARS_LEFT, y, BAR_LENGTH, height)
    for index, rate in enumerate(rates):
        if rate is None:
            continue
        paint = f'fill="{BAR_COLOURS[index]}"'
        yield box(BARS_LEFT, y + index * BAR, BAR_LENGTH * min(rate.measured / bound, 1), BAR, paint)
        x = BARS_LEFT + BAR_LENGTH + 65 * (index + 1)
        yield text(x, baseline, f"{rate.measured:,.0f}", f'text-anchor="end" font-weight="bold" {paint}')
    yield text(BARS_LEFT + BAR_LENGTH + 65 * len(rates) + 12, baseline, f"of {bound:,.0f}")


def draw(reports: list[Report], names: list[str], models: list[str], streams: list[int] | None) -> str:
    title = f"Tokens a second while decoding at a context of 1,024, on an {reports[0].card}"
    parts = [text(0, 16, title, 'font-size="15" font-weight="bold"'), *legend(names, 16 + LINE)]
    y = 16 + LINE + GAP
    for model in models:
        parts.append(text(0, y + LINE, model, 'font-weight="bold"'))
        y += LINE + GAP
        for count, own in sorted(reports[0].rates[model].items()):
            if streams is None or count in streams:
                rates = [report.rates.get(model, {}).get(count) for report in reports]
                parts += bars(count, rates, own.memory_bound, y)
                y += BAR * len(reports) + GAP
    size = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}><title>{escape(title)}</title>'
    return "\n".join([head, *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lockstep", type=Path, help="from scripts/speed --json")
    parser.add_argument("other", type=Path, nargs="?", help="the same for another server, with --url")
    parser.add_argument("--other-name", help="for the legend, in place of that server's URL")
    parser.add_argument("--models", nargs="+", help="by default, all of the first file's")
    parser.add_argument("--streams", nargs="+", type=int, help="likewise")
    options = parser.parse_args()
    reports = [read_report(path) for path in (options.lockstep, options.other) if path]
    if reports[0].card != reports[-1].card:
        parser.error(f"the files are of different cards: {reports[0].card} and {reports[-1].card}")
    models = options.models or list(reports[0].rates)
    if not models or not set(models) <= set(reports[0].rates):
        parser.error(f"{options.lockstep} has steps of these models only: {list(reports[0].rates)}")
    names = [reports[0].server, options.other_name or reports[-1].server][: len(reports)]
    print(draw(reports, names, models, options.streams))


if __name__ == "__main__":
    main()

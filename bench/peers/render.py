"""The results as Markdown tables and as an SVG chart."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from html import escape

from suites import SMALL_MESSAGE, Method, Ratio, Table


@dataclass
class Series:
    request: str
    seconds: list[float] = field(default_factory=list)
    launches: float = 0


@dataclass
class Column:
    """One layout's results, by the methods' labels."""

    layout: str
    series: dict[str, Series] = field(default_factory=dict)
    extra_bytes: float | None = None


def medians(table: Table, column: Column) -> dict[str, float]:
    raw = {label: statistics.median(s.seconds) for label, s in column.series.items() if s.seconds}
    return {
        method.label: raw[method.label] - raw.get(method.less or "", 0)
        for method in table.methods
        if method.label in raw
    }


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def time_cell(method: Method, column: Column, times: dict[str, float], unit: float) -> str:
    if method.label not in times:
        return "-"
    chosen = column.series[method.label].request.partition("=")[2]
    return figure(times[method.label] / unit) + (f" ({chosen})" if method.requests[1:] else "")


def ratio_value(ratio: Ratio, times: dict[str, float]) -> float | None:
    slower = [times[label] for label in ratio.slower if label in times]
    if ratio.meaningless or not slower or ratio.faster not in times:
        return None
    return ratio.traffic * min(slower) / times[ratio.faster]


def ratio_cell(ratio: Ratio, times: dict[str, float]) -> str:
    value = ratio_value(ratio, times)
    return "-" if value is None else f"{value:.2f}"


def markdown(corner: str, columns: list[Column], rows: list[list[str]]) -> str:
    head = [[corner, *(column.layout for column in columns)], ["---", *["---:"] * len(columns)]]
    filled = [row for row in rows if any(cell != "-" for cell in row[1:])]
    return "".join(f"| {' | '.join(row)} |\n" for row in head + filled)


def time_table(table: Table, columns: list[Column]) -> str:
    unit, unit_name = (1e-6, "us") if table.layouts == [SMALL_MESSAGE] else (1e-3, "ms")
    times = [medians(table, column) for column in columns]
    rows = [
        [method.label, *(time_cell(method, c, medians(table, c), unit) for c in columns)]
        for method in table.methods
    ]
    rows += [[f"**{r.label}**", *(ratio_cell(r, t) for t in times)] for r in table.ratios]
    memory = [f"{c.extra_bytes / 2**20:.1f}" if c.extra_bytes else "-" for c in columns]
    rows.append(["gradsync's extra MiB per rank", *memory])
    return markdown(f"{table.title} ({unit_name})", columns, rows)


def count_table(table: Table, columns: list[Column]) -> str:
    rows = [
        [
            method.label,
            *(
                f"{column.series[method.label].launches:g}"
                if method.label in column.series
                else "-"
                for column in columns
            ),
        ]
        for method in table.methods
    ]
    return markdown(f"{table.title} (kernels and copies, on gpusim)", columns, rows)


PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 480, 225, 200, 19


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{style}>{escape(content)}</text>'


def panel(methods: list[Method], name: str, times: dict[str, float]) -> list[str]:
    parts = [text(LABEL_WIDTH, 14, name, ' font-weight="bold"')]
    longest = max(times.values())
    for row, method in enumerate(methods):
        y = 22 + row * ROW_HEIGHT
        seconds = max(times.get(method.label, 0), 0)
        width = round(BAR_WIDTH * seconds / longest, 1)
        colour = "#1f6fb5" if method.label.startswith("gradsync") else "#a9adb3"
        parts += [
            text(LABEL_WIDTH - 6, y + 12, method.label, ' text-anchor="end"'),
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:g}" height="15" fill="{colour}"/>',
            text(LABEL_WIDTH + width + 5, y + 12, figure(1e3 * seconds) if seconds else "-"),
        ]
    return parts


def chart(table: Table, columns: list[Column]) -> str:
    """A panel of bars for each layout, two panels to a row."""
    methods = [m for m in table.methods if m.charted and m.label in columns[0].series]
    panel_height = 36 + len(methods) * ROW_HEIGHT
    width = PANEL_WIDTH * min(2, len(columns))
    height = 36 + panel_height * ((len(columns) + 1) // 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 22, f"{table.title}: median ms per step; shorter is better", ' font-size="15"'),
    ]
    for index, column in enumerate(columns):
        x, y = PANEL_WIDTH * (index % 2), 36 + panel_height * (index // 2)
        times = medians(table, column)
        parts += [f'<g transform="translate({x} {y})">', *panel(methods, column.layout, times)]
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])

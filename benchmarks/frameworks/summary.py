"""Turn the samples of run.py into one table and a chart. Usage: summary.py VENVS CHART.svg"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import median

WORKLOADS = {  # title, figure, unit
    "cold": ("Cold start", "cpu_ms", "ms"),
    "loop": ("A turn", "cpu_ms_turn", "ms"),
    "long": ("200 turns", "cpu_s", "s"),
    "stream": ("A delta", "cpu_us_delta", "µs"),
    "fanout": ("500 runs at once", "cpu_s", "s"),
    "durable": ("200 turns, stored", "cpu_s", "s"),
}
PEERS = {  # and the package whose version is given
    "perdure": "perdure",
    "pydantic_ai": "pydantic_ai_slim",
    "openai_agents": "openai_agents",
    "langgraph": "langgraph",
    "agno": "agno",
    "strands": "strands_agents",
    "bare_aiohttp": "aiohttp",
}
FLOOR = "bare_aiohttp"
STORES_ONLY_AT_THE_END = ("durable", "agno")
PANEL_WIDTH, PANEL_HEIGHT, BAR_WIDTH = 310, 165, 140


def label(peer: str) -> str:
    return "bare loop" if peer == FLOOR else peer.replace("_", "-")


def medians(samples: list[dict], workload: str, figure: str, peers: Iterable[str] = PEERS) -> dict[str, float]:
    """By peer. One with several variants gets its best."""
    series = defaultdict(list)
    for sample in samples:
        if sample["workload"] == workload and (workload, sample["peer"]) != STORES_ONLY_AT_THE_END:
            series[sample["peer"]].append(sample[figure])
    variants = {peer: [median(s) for name, s in series.items() if name.partition(":")[0] == peer] for peer in peers}
    return {peer: min(figures) for peer, figures in variants.items() if figures}


def number(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def print_row(title: str, figures: dict[str, float]) -> None:
    best = min(figure for peer, figure in figures.items() if peer not in ("perdure", FLOOR))
    cells = [number(figures[peer]) if peer in figures else "" for peer in PEERS]
    ratios = f"{best / figures['perdure']:.1f}× | {figures['perdure'] / figures[FLOOR]:.1f}×"
    print(f"| {title} | {' | '.join(cells)} | {ratios} |")


def print_beside(samples: list[dict], other: str, rows: list[tuple[str, str, str]]) -> None:
    print(f"\n| | perdure | {label(other)} | perdure over {label(other)} |\n|---|---|---|---|")
    for title, workload, figure in rows:
        ours, theirs = medians(samples, workload, figure, ["perdure", other]).values()
        print(f"| {title} | {number(ours)} | {number(theirs)} | {ours / theirs:.2f} |")


def panel(index: int, title: str, figures: dict[str, float]) -> str:
    left, top = 10 + index % 3 * PANEL_WIDTH, 45 + index // 3 * PANEL_HEIGHT
    shapes = [f'<text x="{left}" y="{top}" font-weight="600">{title}</text>']
    for row, (peer, figure) in enumerate(sorted(figures.items(), key=lambda item: item[1])):
        y, width = top + 10 + row * 19, max(1.5, BAR_WIDTH * figure / max(figures.values()))
        colour = "#0b7a6b" if peer == "perdure" else "#b4bcc6"
        shapes += [
            f'<text x="{left}" y="{y + 11}">{label(peer)}</text>',
            f'<rect x="{left + 100}" y="{y}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>',
            f'<text x="{left + 105 + width:.1f}" y="{y + 11}">{number(figure)}</text>',
        ]
    return "\n".join(shapes)


def chart(panels: list[str]) -> str:
    size = f"0 0 {3 * PANEL_WIDTH + 10} {2 * PANEL_HEIGHT + 35}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{size}" font-family="sans-serif" font-size="12" '
        'fill="#1f2933">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        '<text x="10" y="20" font-size="14">CPU time of the framework itself. Shorter is better.</text>\n'
        + "\n".join(panels)
        + "\n</svg>\n"
    )


def main(venvs: Path, chart_file: Path) -> None:
    samples = [json.loads(line) for line in (venvs / "samples.jsonl").read_text().splitlines()]
    print(f"\n| | {' | '.join(map(label, PEERS))} | Best other over perdure | perdure over bare |")
    print("|---" * (len(PEERS) + 3) + "|")
    panels = []
    for workload, (title, figure, unit) in WORKLOADS.items():
        print_row(f"{title}, {unit}", figures := medians(samples, workload, figure))
        panels.append(panel(len(panels), f"{title}, {unit}", figures))
    print_row("Memory with 500 runs, MB", medians(samples, "fanout", "rss_mb"))
    print_row("Store after 200 turns, MB", medians(samples, "durable", "disk_mb"))
    print_row("Packages installed", medians(samples, "install", "packages"))
    timings = [(f"{title}, {unit}", workload, figure) for workload, (title, figure, unit) in WORKLOADS.items()]
    print_beside(samples, "first_release", timings)
    stored = {"CPU, s": "cpu_s", "Time, s": "wall_s", "Store, MB": "disk_mb", "Memory, MB": "rss_mb"}
    print_beside(samples, "dbos", [(title, "durable", figure) for title, figure in stored.items()])
    found = (next((venvs / peer).glob(f"lib/*/site-packages/{name}-*.dist-info")) for peer, name in PEERS.items())
    print("\nVersions:", ", ".join(path.stem.replace("-", " ").replace("_", "-") for path in found))
    chart_file.write_text(chart(panels), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

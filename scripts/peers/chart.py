"""The comparison as an SVG picture: a row of bars for each workload, each row on a scale of its own."""

from collections.abc import Mapping

SERIES = {
    "kvferry": ("kvferry, in process", "#0b5cad"),
    "kvferry-served": ("kvferry, served", "#5fa8e8"),
    "openvino": ("OpenVINO GenAI", "#707070"),
    "llama.cpp": ("llama.cpp", "#b5b5b5"),
}
WIDTH, LEFT, LONGEST, TOP, BAR, GAP = 720, 90, 560, 66, 16, 16


def draw_chart(speeds: Mapping[str, Mapping[str, float]]) -> str:
    shown = [name for name in SERIES if name in speeds]
    parts = [_text(16, 24, "Output tokens a second, with 16-bit weights", 'font-weight="bold"')]
    for number, name in enumerate(shown):
        label, colour = SERIES[name]
        parts += [_bar(LEFT + 150 * number, 38, 14, colour), _text(LEFT + 150 * number + 20, 50, label)]
    y = TOP
    for workload in speeds[shown[0]] if shown else ():
        best = max(speeds[name][workload] for name in shown)
        parts.append(_text(LEFT - 10, y + BAR * len(shown) // 2 + 4, workload, 'text-anchor="end"'))
        for name in shown:
            length = round(LONGEST * speeds[name][workload] / best)
            parts += [
                _bar(LEFT, y, length, SERIES[name][1]),
                _text(LEFT + length + 6, y + 12, f"{speeds[name][workload]:.1f}"),
            ]
            y += BAR
        y += GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"])


def _bar(x: int, y: int, length: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{text}</text>'

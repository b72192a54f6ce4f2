"""A bar chart of tasks a second."""

from html import escape

LABELS, PANEL, LINE = 310, 260, 26


def draw(rates):
    """`rates` gives each system's tasks a second in the chain and in the map."""
    parts = []
    for panel, title in enumerate(["Chain, tasks a second", "Map, tasks a second"]):
        left, most = LABELS + panel * PANEL, max(pair[panel] for pair in rates.values())
        parts.append(f'<text x="{left}" y="20" font-weight="bold">{title}</text>')
        for line, (name, pair) in enumerate(sorted(rates.items(), key=lambda item: -item[1][1]), 1):
            top, width = 6 + line * LINE, max(pair[panel] / most * (PANEL - 70), 1)
            colour = "#2563eb" if name == "Rayflow" else "#9ca3af"
            parts.append(f'<rect x="{left}" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 6:.0f}" y="{top + 14}">{pair[panel]:,.0f}</text>')
            if panel == 0:
                parts.append(f'<text x="10" y="{top + 14}">{escape(name)}</text>')
    size = f'width="{LABELS + 2 * PANEL}" height="{(len(rates) + 1) * LINE + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])

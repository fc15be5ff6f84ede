"""A bar chart of speed ratios, as SVG."""

from html import escape

LABELS, BARS, ROW, TOP = 520, 330, 26, 40


def bar_chart(ratios):
    scale, height = BARS / max(ratios.values()), TOP + ROW * len(ratios) + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 70}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Steps a second under isotrain, over the peer\'s '
        "(2 ranks, float32)</text>",
    ]
    for row, (label, ratio) in enumerate(ratios.items()):
        y, width = TOP + ROW * row, ratio * scale
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{width:.0f}" height="{ROW - 7}" fill="#2f6fb0"/>',
            f'<text x="{LABELS + max(width, scale) + 6:.0f}" y="{y + 14}">{ratio:.2f}×</text>',
        ]
    even = LABELS + scale
    parts += [
        f'<path d="M{even:.0f} {TOP - 4}V{height - 24}" stroke="#222" stroke-dasharray="3 3"/>',
        f'<text x="{even:.0f}" y="{height - 9}" text-anchor="middle">the peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])

"""The arena over time, as SVG."""

from html import escape

from graphmill.plugins.inplace.plan import MemoryPlan

_LEFT, _TOP, _WIDTH, _HEIGHT = 76, 52, 864, 320
_MOST_DRAWN = 1500
_SINGLE, _SHARED, _PEAK = "#7fa8d6", "#3f9c78", "#c2410c"


def arena_svg(plan: MemoryPlan) -> str:
    """Draw each buffer as a rectangle, with time running right and offsets up."""
    steps, arena = max(len(plan.steps), 1), max(plan.arena_bytes, 1)
    right, bottom = _LEFT + _WIDTH, _TOP + _HEIGHT
    title = f"Arena {_amount(plan.arena_bytes)}, lower bound {_amount(plan.lower_bound_bytes)}"
    title += f", without reuse {_amount(plan.no_reuse_bytes)}"
    if plan.unplanned:
        title += f"; {len(plan.unplanned)} tensors of unknown size are left out"
    held = sorted(
        zip(plan.buffers, plan.tensors_by_buffer(), strict=True),
        key=lambda pair: -pair[0].size * (pair[0].upper - pair[0].lower),
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right + 20} {bottom + 40}"'
        ' role="img" font-family="sans-serif" font-size="12">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(_LEFT, 20, title, "start"),
    ]
    legend = {_SINGLE: "one tensor", _SHARED: "shared in place or by views", _PEAK: "peak"}
    for left, (colour, label) in zip((0, 100, 300), legend.items(), strict=True):
        parts.append(f'<rect x="{_LEFT + left}" y="30" width="10" height="10" fill="{colour}"/>')
        parts.append(_text(_LEFT + left + 14, 39, label, "start"))
    for quarter in range(5):
        y = bottom - _HEIGHT * quarter / 4
        parts.append(f'<path d="M{_LEFT} {y}H{right}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y + 4, _amount(plan.arena_bytes * quarter / 4), "end"))
    for step in sorted({steps * quarter // 4 for quarter in range(5)}):
        parts.append(_text(_LEFT + _WIDTH * step / steps, bottom + 16, str(step), "middle"))
    for block, tensors in held[:_MOST_DRAWN]:
        names = ", ".join(_printable(tensor.name) for tensor in tensors[:3])
        more = f" and {len(tensors) - 3} more" if len(tensors) > 3 else ""
        parts.append(
            f'<rect x="{_LEFT + _WIDTH * block.lower / steps:.2f}"'
            f' y="{bottom - _HEIGHT * (block.offset + block.size) / arena:.2f}"'
            f' width="{_WIDTH * (block.upper - block.lower) / steps:.2f}"'
            f' height="{_HEIGHT * block.size / arena:.2f}" stroke="#fff" stroke-width=".3"'
            f' fill="{_SHARED if len(tensors) > 1 else _SINGLE}">'
            f"<title>{names}{more}: {_amount(block.size)} at {block.offset}</title></rect>"
        )
    peak = _LEFT + _WIDTH * (plan.peak_step + 0.5) / steps
    parts.append(f'<path d="M{peak:.2f} {_TOP}V{bottom}" stroke="{_PEAK}" stroke-dasharray="4"/>')
    omitted = f" (the {_MOST_DRAWN} largest buffers)" if len(held) > _MOST_DRAWN else ""
    parts.append(_text(_LEFT + _WIDTH / 2, bottom + 33, f"step{omitted}", "middle"))
    return "\n".join([*parts, "</svg>", ""])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _printable(name: str) -> str:
    """Replace control characters, which XML cannot hold even when they are escaped."""
    return escape("".join(c if c.isprintable() else "\ufffd" for c in name[-80:]))


def _amount(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

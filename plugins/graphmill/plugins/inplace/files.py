"""The plan as a C header, and as an SVG picture of the arena over time."""

import re
from html import escape

from graphmill.plugins.inplace.plan import MemoryPlan

_LONGEST_NAME = 48
_LONGEST_LITERAL_BYTES = 4095  # all that C99 promises
_LEFT, _TOP, _WIDTH, _HEIGHT = 76, 52, 864, 320
_MOST_DRAWN = 1500
_SINGLE, _SHARED, _PEAK = "#7fa8d6", "#3f9c78", "#c2410c"


def c_header(plan: MemoryPlan) -> str:
    """Write the plan as a header that is valid C99 and C++, whatever the tensors are called."""
    lines = [
        "/* A memory plan by Graphmill. Steps and offsets hold only for the plan's dimensions. */",
        "#ifndef GRAPHMILL_PLAN_H",
        "#define GRAPHMILL_PLAN_H",
        "",
        f"#define GRAPHMILL_PLAN_VERSION {plan.version}",
        f"#define GRAPHMILL_ARENA_BYTES {plan.arena_bytes}ULL",
        f"#define GRAPHMILL_ARENA_ALIGNMENT {plan.alignment}",
        f"#define GRAPHMILL_TENSOR_COUNT {len(plan.tensors)}",
        f"#define GRAPHMILL_UNPLANNED_COUNT {len(plan.unplanned)}",
        f"#define GRAPHMILL_STEP_COUNT {len(plan.steps)}",
        "",
    ]
    for prefix, sizes in (
        ("DIM", list(plan.dims.items())),
        ("OFFSET", [(tensor.name, tensor.offset) for tensor in plan.tensors]),
    ):
        names = _identifiers([name for name, _ in sizes])
        for name, (_, size) in zip(names, sizes, strict=True):
            lines.append(f"#define GRAPHMILL_{prefix}_{name} {size}ULL")
    return "\n".join(
        [
            *lines,
            "",
            "/* Both tables end with a row of zeros. */",
            "static const struct graphmill_tensor {",
            "    const char *graph, *name;",
            "    unsigned long long offset, bytes;",
            "} graphmill_tensors[] = {",
            *(
                f"    {{{_literal(t.graph)}, {_literal(t.name)}, {t.offset}ULL, {t.bytes}ULL}},"
                for t in plan.tensors
            ),
            "    {0, 0, 0, 0}",
            "};",
            "",
            "/* The offsets are valid only when the nodes run in this order. */",
            "static const struct graphmill_step {",
            "    const char *graph;",
            "    unsigned long node;",
            "    int is_view;",
            "} graphmill_steps[] = {",
            *(
                f"    {{{_literal(s.graph)}, {s.node}, {int(s.view_of is not None)}}},"
                for s in plan.steps
            ),
            "    {0, 0, 0}",
            "};",
            "",
            "#endif",
            "",
        ]
    )


def _identifiers(names: list[str]) -> list[str]:
    """Make a distinct C identifier for each name. Names that clash get their position added."""
    plain = [re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-_LONGEST_NAME:] for name in names]
    taken: set[str] = set()
    for index in sorted(range(len(names)), key=lambda index: plain[index] != names[index]):
        while not plain[index] or plain[index] in taken:
            plain[index] += f"_{index}"
        taken.add(plain[index])
    return plain


def _literal(text: str) -> str:
    """Quote a string for C.

    Escapes are octal, because hexadecimal ones run on into the next character. `?` is escaped too,
    because it could start a trigraph.
    """
    data = text.encode(errors="replace")[:_LONGEST_LITERAL_BYTES]
    kept = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(kept)}"'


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

"""The plan as a C header."""

import re

from graphmill.plugins.inplace.plan import MemoryPlan

_LONGEST_NAME = 48
_LONGEST_LITERAL_BYTES = 4095  # all that C99 promises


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

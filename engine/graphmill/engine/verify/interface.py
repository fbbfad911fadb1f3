"""What callers see of a model: the names, order, types and shapes of its inputs and outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphmill.engine.model.protos import fits, fixed_sizes, type_name
from graphmill.engine.runtime.faults import Mismatch
from graphmill.engine.verify.network import Network
from graphmill.engine.verify.segments import same_tensor


def check_interface(source: Network, result: Network, dims: Mapping[str, int]) -> None:
    """Raise Mismatch unless the result takes and gives what the source does, with `dims` fixed."""
    sides = {"input": (source.inputs, result.inputs), "output": (source.outputs, result.outputs)}
    for kind, (olds, news) in sides.items():
        if list(olds) != list(news):
            name = next((n for n in (*olds, *news) if (n in olds) != (n in news)), None)
            change = "is missing" if name in olds else "is new" if name else "is out of order"
            name = name or next(old for old, new in zip(olds, news, strict=True) if old != new)
            raise Mismatch(name, f"{kind} {name!r} {change}")
        for name, old in olds.items():
            if old.WhichOneof("value") and type_name(old) != type_name(news[name]):
                text = f"has type {type_name(news[name])}, not {type_name(old)}"
                raise Mismatch(name, f"{kind} {name!r} {text}")
    for name, old in source.inputs.items():
        got = fixed_sizes(result.inputs[name])
        if got not in (want := fixed_sizes(old, dims), fixed_sizes(old)):
            raise Mismatch(name, f"input {name!r} has shape {_show(got)}, not {_show(want)}")
        defaults = source.constants.get(name), result.constants.get(name)
        if (name in source.defaults) != (name in result.defaults) or (
            defaults[0] is not None and defaults[1] is not None and not same_tensor(*defaults)  # type: ignore[arg-type]
        ):
            raise Mismatch(name, f"input {name!r} does not have the same default")
    _check_subgraph_names(source, result)


def _check_subgraph_names(source: Network, result: Network) -> None:
    """An operator such as BeamSearch finds the inputs and outputs of its subgraphs by name."""

    def signatures(network: Network) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        for step in (step for step in network.steps if step.node.domain):
            for body in step.bodies:
                names = tuple(value.name for value in (*body.input, *body.output))
                yield step.operator, step.makes[0], names

    known = {(operator, names) for operator, _, names in signatures(source)}
    for operator, value, names in signatures(result):
        if (operator, names) not in known and any(operator == other for other, _ in known):
            raise Mismatch(value, f"a subgraph of {operator} has other input or output names")


def check_declared(source: Network, result: Network, outputs: Mapping[str, Any]) -> None:
    """Raise Mismatch if the result promises a shape for an output that it does not have."""
    for name, declared in result.outputs.items():
        value = outputs[name]
        if isinstance(value, np.ndarray) and fits(source.outputs[name], value.shape):  # noqa: SIM102
            if not fits(declared, value.shape):
                text = f"is declared as {_show(fixed_sizes(declared))} but is {list(value.shape)}"
                raise Mismatch(name, f"output {name!r} {text}")


def _show(sizes: list[int | None] | None) -> str:
    return "unknown" if sizes is None else str(sizes).replace("None", "?")

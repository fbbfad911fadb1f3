"""The `fold` pass: constants, dead and repeated work, and arithmetic identities."""

from graphmill.engine import Registry, hookimpl
from graphmill.plugins.fold import arithmetic, constants, repeats


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.rules(
        "fold",
        [*constants.RULES, *arithmetic.RULES, *repeats.RULES],
        "Fold constants and remove dead, repeated and neutral work.",
        options=constants.FoldOptions,
    )

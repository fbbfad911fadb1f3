"""The `fold` pass: constants, dead and repeated work, and arithmetic identities."""

from graphmill.engine import OperatorFacts, Registry, hookimpl
from graphmill.plugins.fold import arithmetic, constants, contrib, repeats, sharing


@hookimpl
def register_passes(registry: Registry) -> None:
    registry.rules(
        "fold",
        [*constants.RULES, *arithmetic.RULES, *repeats.RULES, *sharing.RULES],
        "Fold constants and remove dead, repeated and neutral work.",
        options=constants.FoldOptions,
    )


@hookimpl
def register_operator_facts() -> dict[str, OperatorFacts]:
    return contrib.FACTS

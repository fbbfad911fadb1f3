"""When a cron expression fires."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from graphmill.engine.errors import unknown_name

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


def next_firing(expression: str, timezone: str, after: float) -> float:
    """The first firing later than `after`. Times are seconds since the epoch."""
    start = datetime.fromtimestamp(after, ZoneInfo(timezone))
    # In the hour that autumn repeats, cronsim goes back to that hour's first occurrence.
    firings = (when.timestamp() for when in CronSim(_MACROS.get(expression, expression), start))
    return next((when for when in firings if when > after), float("inf"))


def check_expression(expression: str) -> str:
    try:
        never = next_firing(expression, "UTC", datetime.now(UTC).timestamp()) == float("inf")
    except CronSimError as error:
        reason = str(error).lower()
        raise ValueError(f"{reason}; expected a cron expression such as '30 2 * * *'") from None
    if never:
        raise ValueError("that time never comes")
    return expression


def check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = str(unknown_name("time zone", name, available_timezones())).partition(" choose")[0]
        raise ValueError(f"{hint} Use a name such as Europe/Paris") from None
    return name

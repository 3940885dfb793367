"""The words that every part of the record shares."""

from typing import Final, Literal, get_args

Direction = Literal["c2s", "s2c"]
Kind = Literal["req", "resp", "notif", "stderr", "invalid", "http", "event", "trail"]
Status = Literal[
    "pending",
    "ok",
    "tool_error",
    "rpc_error",
    "http_error",
    "transport_error",
    "cancelled",
    "denied",
    "unanswered",
    "unsupported",
]

DIRECTIONS: Final[tuple[Direction, ...]] = get_args(Direction)
KINDS: Final[tuple[Kind, ...]] = get_args(Kind)
MESSAGE_KINDS: Final = ("req", "resp", "notif")
"""The kinds of frame that hold a JSON-RPC message."""
STATUSES: Final[tuple[Status, ...]] = get_args(Status)
FAILURES: Final = frozenset(STATUSES) - {"pending", "ok", "cancelled", "unsupported"}
FILE_ENDS: Final = "The file ends here."
REPLY_END: Final = "reply/end"
"""The event that a JSON reply ended properly, some time after its answer."""
ANSWERED: Final = ("ok", "tool_error", "rpc_error")
OPPOSITE: Final[dict[Direction, Direction]] = {"c2s": "s2c", "s2c": "c2s"}

STATELESS_VERSION: Final = "2026-07-28"
ASSUMED_VERSION: Final = "2025-03-26"

METHODS: Final = frozenset(
    {
        "completion/complete",
        "elicitation/create",
        "initialize",
        "logging/setLevel",
        "ping",
        "prompts/get",
        "prompts/list",
        "resources/list",
        "resources/read",
        "resources/subscribe",
        "resources/templates/list",
        "resources/unsubscribe",
        "roots/list",
        "sampling/createMessage",
        "server/discover",
        "subscriptions/listen",
        "tasks/cancel",
        "tasks/get",
        "tasks/list",
        "tasks/result",
        "tasks/update",
        "tools/call",
        "tools/list",
    }
)

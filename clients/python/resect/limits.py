"""Limits on requests that both the daemon and its clients enforce."""

MAX_REQUEST_VALUES = 1_000_000
"""Fields and list items in one request, at any depth."""

MAX_LIST_ITEMS = 10_000
"""The longest list that any RPC accepts, which is a batch's targets."""

MAX_EXAMPLES = 100_000
"""In one uploaded set."""

READ_AHEAD_BYTES = 128 << 20
"""How much of a set is buffered and checked before its first example is sent, or decoded."""

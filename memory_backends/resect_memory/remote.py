"""Calls to a store's server. They go through its asyncio client, since that one can be stopped at a deadline."""

import asyncio
import threading
from collections.abc import Awaitable
from functools import cache

TIMEOUT_SECONDS = 10.0


def in_time[Result](call: Awaitable[Result]) -> Result:
    try:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(call, TIMEOUT_SECONDS), _loop()).result()
    except TimeoutError:
        raise TimeoutError(f"no answer in {TIMEOUT_SECONDS:g} seconds") from None


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="memory", daemon=True).start()
    return loop

"""Counts the values of a JSON text without parsing it. Parsed, a 3-byte value takes hundreds of bytes."""

import re
from dataclasses import dataclass

from resect.limits import MAX_LIST_ITEMS, MAX_REQUEST_VALUES

MAX_DEPTH = 32
MAX_KEY_CHARACTERS = 60
# A value has at most a key, a string or two brackets, and a comma.
MAX_TOKENS = 4 * MAX_REQUEST_VALUES
# The closing quote is optional, so that an unterminated string is scanned only once.
TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{},]', re.DOTALL)


@dataclass
class Container:
    is_list: bool
    key: str = ""
    comma_count: int = 0


def check_json_limits(text: str) -> None:
    """Raises ValueError at the first value over a limit. Syntax errors are left to the parser."""
    stack: list[Container] = []
    value_count = 0
    for token_count, token in enumerate(TOKEN.finditer(text)):
        character = text[token.start()]
        if character in "[{":
            stack.append(Container(is_list=character == "["))
            value_count += 1
            if len(stack) > MAX_DEPTH:
                raise ValueError(f"it may be nested at most {MAX_DEPTH} levels deep")
        elif not stack:
            return
        elif character in "]}":
            stack.pop()
        elif character == ",":
            stack[-1].key = ""
            stack[-1].comma_count += 1
            value_count += 1
            if stack[-1].is_list and stack[-1].comma_count >= MAX_LIST_ITEMS:
                path = ".".join(str(parent.comma_count) if parent.is_list else parent.key for parent in stack[:-1])
                raise ValueError(f"{path}: a list may have at most {MAX_LIST_ITEMS} items")
        elif not stack[-1].key:
            stack[-1].key = text[token.start() + 1 : min(token.end() - 1, token.start() + MAX_KEY_CHARACTERS)]
        if value_count > MAX_REQUEST_VALUES or token_count > MAX_TOKENS:
            raise ValueError(f"a request may have at most {MAX_REQUEST_VALUES} values in all: split it")

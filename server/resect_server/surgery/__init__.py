"""Locating a target and proposing edits. Nothing here changes the resident weights."""

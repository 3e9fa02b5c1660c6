"""Watching representations: sentinels, how languages are arranged, and how both move. See docs/drift.md."""

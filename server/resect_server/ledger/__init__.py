"""The durable record of edits."""

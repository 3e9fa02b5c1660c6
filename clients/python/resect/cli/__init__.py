"""The `resect` command."""

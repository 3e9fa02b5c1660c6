"""The Resect daemon."""

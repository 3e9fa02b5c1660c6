"""Measuring what an edit removed and what it harmed."""

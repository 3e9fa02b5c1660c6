"""The use cases, and the thread that owns the model."""

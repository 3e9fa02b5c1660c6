"""From a target to what the model knows of it."""

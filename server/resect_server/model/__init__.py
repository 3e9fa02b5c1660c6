"""Loading, running and recomposing the resident model."""

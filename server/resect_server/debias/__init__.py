"""Concept vectors, the confound check, and the methods that take a bias out of a classifier or a language model."""

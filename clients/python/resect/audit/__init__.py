"""Digests and signatures: all that an auditor needs, with no daemon and no torch."""

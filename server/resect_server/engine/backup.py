"""Backup, which needs no model."""

from resect_server.ledger.backup import back_up

__all__ = ["back_up"]

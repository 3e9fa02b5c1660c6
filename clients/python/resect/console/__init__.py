"""The web console and the HTTP gateway: one process, and a client of the daemon like any other."""

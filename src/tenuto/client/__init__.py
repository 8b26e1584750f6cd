"""A server's sessions, with the library's verbs. Nothing here imports torch."""

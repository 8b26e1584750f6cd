"""Tokens in and tokens out, over any kind of cache. Chats and raw sessions are built on this."""

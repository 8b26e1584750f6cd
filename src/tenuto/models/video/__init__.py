"""Video chat: a vision tower in front of a chat model."""

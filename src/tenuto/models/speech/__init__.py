"""Spoken conversation: Whisper, then a chat model, then a Piper voice."""

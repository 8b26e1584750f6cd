"""OpenAI's Realtime protocol: a spoken or typed conversation over a WebSocket."""

"""OpenAI's routes: chat completions, responses and models."""

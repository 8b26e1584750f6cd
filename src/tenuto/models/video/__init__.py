"""Chat about images and video, on SmolVLM."""

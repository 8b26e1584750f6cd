"""How values cross a network. Nothing here imports torch, and nothing is ever unpickled."""

"""How each family writes its thoughts and its calls, and the parser and grammar that follow it."""

"""Where sessions and prefixes are when they are not in memory."""

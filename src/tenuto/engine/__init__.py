"""Sessions, turns, scheduling and residency, for any model."""

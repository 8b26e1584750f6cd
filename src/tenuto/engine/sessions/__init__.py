"""Sessions, their history, and their turns as transactions."""

"""Which work runs in each step, and who runs the steps."""

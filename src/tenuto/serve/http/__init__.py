"""What every route stands on: access, limits, bodies, errors and event streams."""

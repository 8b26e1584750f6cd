"""Health, totals, metrics and the dashboard."""

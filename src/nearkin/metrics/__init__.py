"""Scores, their standard errors, and decision thresholds."""

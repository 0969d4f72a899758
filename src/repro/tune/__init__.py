"""Rerun a user's own loader under other settings, and find the smallest that is near the best."""

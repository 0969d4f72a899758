"""Synthetic volumes and slides, and a user's own files found and checked."""

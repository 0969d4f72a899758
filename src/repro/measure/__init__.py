"""Start, cap and sample a process tree from outside, and gather the probe's events."""

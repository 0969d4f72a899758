"""Records in; comparisons, verdicts and findings out. No I/O."""

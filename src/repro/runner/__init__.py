"""Find notebooks, check their parameters, and run them through papermill."""

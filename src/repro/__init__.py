"""Rerunnable investigations of data-loading troubles in medical-imaging PyTorch."""

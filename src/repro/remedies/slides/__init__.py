"""MONAI's GridPatch for whole slides, read tile by tile instead of all at once.

Nothing is imported here, so that `level` can check a slide without loading PyTorch.
"""

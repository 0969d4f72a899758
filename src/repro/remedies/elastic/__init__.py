"""TorchIO's elastic deformation, made fast.

`field` turns control points into a displacement field; `resample` (numba) and `batch` (torch)
apply it. `transform`, `dictionary` and `batch` are the interfaces for TorchIO, MONAI and batches.
Nothing is imported here, so that each interface loads only the libraries it needs.
"""

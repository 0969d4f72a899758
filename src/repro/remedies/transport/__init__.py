"""How arrays get from a DataLoader worker to the trainer: reused buffers, and a receiving thread.

`parts` takes the large arrays out of an object, `buffers` carries them, and `receiving` is
DataLoader's own iterator with the thread added.
"""

"""The memory of a cache or a queue, predicted before it is built."""

"""The subcommands. Each module's `register(add)` adds its parsers, and sets `act` on them."""

from argparse import ArgumentParser
from collections.abc import Callable

AddParser = Callable[..., ArgumentParser]

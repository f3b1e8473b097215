"""The request that this rank is serving."""

from dataclasses import dataclass


@dataclass
class Request:
    interrupted: bool = False  # set when it ends with a KeyboardInterrupt


current = Request()

"""Note facts about the request that this rank is serving."""

from dataclasses import dataclass


@dataclass
class Request:
    runs_users_code: bool = False
    interrupted: bool = False  # set when it ends with a KeyboardInterrupt


current = Request()

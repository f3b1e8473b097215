"""Find the known ways for a ZeRO job to go wrong, from its log or from its config."""

from .match import Diagnosis, diagnose, explain

__all__ = ["Diagnosis", "diagnose", "explain"]

"""The everyday commands, as functions."""

from blazarr.tools.copying import copy
from blazarr.tools.inspecting import info
from blazarr.tools.tuning import tune
from blazarr.tools.verifying import verify

__all__ = ["copy", "info", "tune", "verify"]

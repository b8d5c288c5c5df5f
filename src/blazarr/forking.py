"""Hooks around a fork, on systems with or without one."""

import os
from collections.abc import Callable

register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

"""Reads a training job's own log, in any format of formats/. `discovery` is the way in.

The worker uses it after a user's command, and `compare` on its two files. So it imports only the standard library.
"""

from .errors import LogError
from .options import Options

__all__ = ["LogError", "Options"]

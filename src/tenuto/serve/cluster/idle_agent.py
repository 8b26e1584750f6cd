"""Runs a local Ray's dashboard agent, which a node must have, with none of its modules.

There is no dashboard for them to serve. Importing them takes seconds, and on a busy machine so
many that the node gives up waiting and does not start.
"""

import runpy
import sys
from unittest import mock

if __name__ == "__main__":
    sys.argv = [*sys.argv[1:], "--minimal"]
    with mock.patch("ray.dashboard.utils.get_all_modules", return_value=[]):
        runpy.run_path(sys.argv[0], run_name="__main__")

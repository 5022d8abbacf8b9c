"""Disable editable installs, whose import hooks would shadow the gramfit on PYTHONPATH."""

import sys

sys.meta_path[:] = [hook for hook in sys.meta_path if "editable" not in type(hook).__module__]

"""`jitattn run` puts this folder first on PYTHONPATH, so that each Python process runs this as it starts."""

import os
import sys

if __name__ == "sitecustomize":
    __import__("_jitattn_watch").watch()

    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    # The program's own takes this module's place. If it has none, `site` expects the ImportError.
    del sys.modules[__name__]
    __import__(__name__)

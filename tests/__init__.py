"""No test reaches a real hub. The clients read their settings as they are imported, so these are set first."""

import atexit
import os
import shutil
import tempfile

from tests.support.hubs import Hubs

HUBS, _HOME = Hubs(), tempfile.mkdtemp(prefix="espalier-tests-")
os.environ.pop("HF_HUB_OFFLINE", None)
if "ESPALIER_TEST_HUBS" not in os.environ:  # Otherwise this is a rank of a test, which has set its own hubs up.
    os.environ.update(HUBS.environment(_HOME))
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)

"""No test reaches a real hub. The clients read their settings as they are imported, so these are set first."""

import atexit
import gc
import os
import shutil
import tempfile

from tests.support.hubs import Hubs

# torch and transformers hold millions of objects, which Python's default would walk again every few tests.
gc.set_threshold(50_000, 10, 20)

# The simulator runs a user's command with this, and so with the user's own hubs.
ORIGINAL_ENVIRONMENT = dict(os.environ)
HUBS = Hubs()
HUB_FOLDER = tempfile.mkdtemp(prefix="espalier-tests-")
os.environ.pop("HF_HUB_OFFLINE", None)
if "ESPALIER_TEST_HUBS" not in os.environ:  # Otherwise this is a rank of a test, which has set its own hubs up.
    os.environ.update(HUBS.environment(HUB_FOLDER))
atexit.register(shutil.rmtree, HUB_FOLDER, ignore_errors=True)

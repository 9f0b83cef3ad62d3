"""Trains a tiny model of every causal and image-text type of the installed transformers, and checks the result.

It exits with status 1 if any type gives a traceback, or other numbers than plain transformers. It needs `fork`.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
# Some default configs name a model on a hub. The libraries read this when they are imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import psutil  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from model_sweep.image_trial import run_image_trial  # noqa: E402
from model_sweep.shrink import has_towers, model_types  # noqa: E402
from model_sweep.table import (  # noqa: E402
    FAILED,
    NO_MODEL,
    ON_IMAGES,
    ON_TEXT,
    REFUSED,
    Result,
    read_table,
    summary,
    write_table,
)
from model_sweep.trial import run_trial  # noqa: E402

PAGE = ROOT / "docs" / "reference" / "models.md"
TIMEOUT_SECONDS = 300
MEMORY_BYTES = 6 * 2**30


def trial(model_type: str, on_images: bool) -> Result:
    """Run one type's trial in a folder of its own, and turn any error into a result."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ESPALIER_CACHE"] = folder  # Reference scores from an earlier sweep would not be checked again.
        try:
            return (run_image_trial if on_images else run_trial)(model_type, Path(folder))
        except Exception as error:
            reason = "a wrong result" if isinstance(error, AssertionError) else "a traceback"
            return Result(FAILED, reason, traceback.format_exc(limit=-4))


def isolated_trial(model_type: str, on_images: bool) -> Result:
    """Run a trial in a forked process, which has the imports already and cannot affect the next type."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_trial, args=(model_type, on_images, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else Result(FAILED, "it ran out of time")
    except EOFError:
        return Result(FAILED, "its process died")
    finally:
        child.kill()
        child.join()


def _send_trial(model_type: str, on_images: bool, sender: Connection) -> None:
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    sender.send(trial(model_type, on_images))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="the model types to try (default: all)")
    parser.add_argument("--images", action="store_true", help="try rows with images, on types that train on text")
    parser.add_argument(
        "--write",
        nargs="?",
        type=Path,
        const=PAGE,
        metavar="PAGE",
        help="put the results into the table of this page (default: docs/reference/models.md)",
    )
    arguments = parser.parse_args()
    known = model_types()
    if arguments.images:
        untrained = {name for name, result in read_table(PAGE).items() if result.outcome in (REFUSED, NO_MODEL)}
        known = [name for name in known if has_towers(name) and name not in untrained]
    if unknown := sorted(set(arguments.types) - set(known)):
        parser.error(f"this sweep has no type named {', '.join(unknown)}")

    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    trial("llama", False)  # This makes the imports that a run leaves until it needs them.
    gc.freeze()

    results = {}
    for model_type in arguments.types or known:
        results[model_type] = result = isolated_trial(model_type, arguments.images)
        print(model_type, *result, sep="\t", flush=True)
    gc.unfreeze()  # Extension modules complain at exit of objects that were never freed.
    print(summary(results))
    if arguments.write:
        start = ON_IMAGES if arguments.images else ON_TEXT
        others = {name: result for name, result in read_table(arguments.write, start).items() if name in known}
        write_table(arguments.write, others | results, transformers.__version__, start)
    return 1 if any(result.outcome == FAILED for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs a real vLLM server on the CPU, to test the client against. It needs Linux, and no GPU.

`build` makes a virtual environment with vLLM. `serve` starts its server on loopback, and passes further flags on to
`vllm serve`. `record` writes the replies that the tests' mock follows. With ESPALIER_VLLM_ENV set to that environment,
tests/rl/test_real_vllm.py runs against the real server, and the real library.
"""

import argparse
import signal
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from vllm_on_cpu.server import build, serving  # noqa: E402


def main() -> None:
    """Run the command that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name) for name in ("build", "serve", "record")}
    for one in parsers.values():
        one.add_argument("environment", type=Path, help="the folder of the virtual environment")
    parsers["build"].add_argument("--torch-index", help="the URL of an index with torch's build for the CPU")
    parsers["serve"].add_argument("--port", type=int, default=8000)
    parsers["serve"].add_argument("model")
    arguments, flags = parser.parse_known_args()
    if flags and arguments.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server ends with this process.
    environment = arguments.environment.absolute()
    if arguments.command == "build":
        build(environment, arguments.torch_index)
    elif arguments.command == "serve":
        with suppress(KeyboardInterrupt), serving(environment, arguments.model, flags, arguments.port) as url:
            print(f"serving at {url}", flush=True)
            signal.pause()
    else:
        from vllm_on_cpu.recording import record

        record(environment, ROOT / "tests/support/vllm_replies.json")


if __name__ == "__main__":
    main()

"""What scripts/gpu-check runs first: the self-check, and then the demo's fit with every step on the GPU.

A server would go on after either had failed, by launching from Python or by using the CPU. This does not.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import gradwire
from gradwire_server.backends import disk_cache
from gradwire_server.backends.cuda import checked_backend
from tests.support.servers import serving

DEMO = Path(__file__).parents[2] / "examples" / "gaussian_process.py"


def main(device):
    start = time.perf_counter()
    backend = checked_backend(device)
    way = "from native code" if backend.native else "FROM PYTHON"
    print(f"the self-check passed on {backend.name} in {time.perf_counter() - start:.0f} s, launching {way}")

    demo = runpy.run_path(DEMO)
    x, y = demo["standardised_data"]()
    with serving(backend) as running, gradwire.Client(running.address) as client:
        start = time.perf_counter()
        result = demo["fit"](client, x, y)
        print(f"the demo's fit took {result.nfev} round trips and {time.perf_counter() - start:.2f} s")
    right = demo["by_scikit_learn"](result.x, x, y)[0]
    print(f"its log likelihood is {-result.fun:.8f}, and scikit-learn's {-right:.8f}")
    return int(not (backend.native and result.success and abs(result.fun - right) < 1e-8 * abs(right)))


if __name__ == "__main__":
    disk_cache.use_directory(os.environ.get("GRADWIRE_CACHE_DIR"))
    if sys.argv[1:] == ["--test-device"]:
        from tests.support.emulator import EmulatedDevice

        sys.exit(main(EmulatedDevice()))
    from gradwire_server.backends.cuda.cupy_device import CupyDevice

    sys.exit(main(CupyDevice(0)))

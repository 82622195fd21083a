"""The program that scripts/gpu-check gives to compute-sanitizer: the self-check, which launches every kernel."""

import cupy

from gradwire_server.backends.cuda import open_gpu

if __name__ == "__main__":
    # Without the pool each array is an allocation of its own, so a step outside it is seen.
    cupy.cuda.set_allocator(None)
    print(f"self-check passed on {open_gpu(0).name}")

import functools
import shutil
import subprocess


@functools.cache
def has_gpu():
    """Asked of the driver, not of CuPy: a GPU that CuPy cannot use must fail the tests, not skip them."""
    program = shutil.which("nvidia-smi")
    return bool(program) and "GPU 0" in subprocess.run([program, "-L"], capture_output=True, text=True).stdout

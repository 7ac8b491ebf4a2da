"""Launches a kernel through NVIDIA's cuda.core, and checks its result. `judge.py` runs this."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, ObjectCode, Program, ProgramOptions, launch

SOURCE = """
extern "C" __global__ void squares(int* out, size_t len) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) out[i] = i * i;
}
"""
LEN = 1000


def compile_as(form: str, device: Device) -> ObjectCode:
    """Compiles to `ptx` or `cubin` with NVRTC, or to `fatbin-MODE` with nvcc and that mode of compression."""
    if not form.startswith("fatbin-"):
        return Program(SOURCE, code_type="c++", options=ProgramOptions(arch=f"sm_{device.arch}")).compile(form)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "squares.cu").write_text(SOURCE)
        mode = f"--compress-mode={form.removeprefix('fatbin-')}"
        subprocess.run(["nvcc", "-fatbin", f"-arch=sm_{device.arch}", mode, "squares.cu"], cwd=folder, check=True)
        return ObjectCode.from_fatbin(Path(folder, "squares.fatbin").read_bytes())


def main(form: str) -> None:
    device = Device()
    device.set_current()
    stream = device.create_stream()
    kernel = compile_as(form, device).get_kernel("squares")

    on_device = device.allocate(4 * LEN, stream=stream)
    on_host = LegacyPinnedMemoryResource().allocate(4 * LEN)
    launch(stream, LaunchConfig(grid=4, block=256), kernel, on_device, ctypes.c_size_t(LEN))
    on_device.copy_to(on_host, stream=stream)
    stream.sync()

    result = list((ctypes.c_int * LEN).from_address(int(on_host.handle)))
    if result != [i * i for i in range(LEN)]:
        sys.exit(f"the result is wrong: {result}")


if __name__ == "__main__":
    main(sys.argv[1])

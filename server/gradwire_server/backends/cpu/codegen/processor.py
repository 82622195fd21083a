"""The processor that code is generated for."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    triple: str
    name: str
    features: tuple[str, ...]  # in LLVM's form: "+avx2" for one that it has, "-avx512f" for one that it lacks

    @property
    def has_avx512(self) -> bool:
        return "+avx512vl" in self.features

    @property
    def has_fma(self) -> bool:
        return "+fma" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "+avx2" in self.features else 16

    def without(self, *prefixes: str) -> "Processor":
        """The same processor, less the features whose names begin so."""
        features = [f"-{each[1:]}" if each[1:].startswith(prefixes) else each for each in self.features]
        return self._replace(features=tuple(features))


@functools.cache
def host_processor() -> Processor:
    try:
        features = tuple(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the processor's name
        features = ()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

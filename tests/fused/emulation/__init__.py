"""The CUDA back end, with its kernels on CPU threads."""

from pathlib import Path

from jaxcells.fused import build, cuda
from jaxcells.fused.cuda_layout import layout_for
from jaxcells.fused.source import cell_header

HERE = Path(__file__).parent
FLAGS = "-std=c++17", "-fPIC", "-shared", "-pthread", "-fno-strict-aliasing", "-ffp-contract=off"


class Emulated:
    """A back end that keeps the layouts that it was asked for, and the loops that it called."""

    def __init__(self, compiler, architecture):
        self.compiler, self.architecture = compiler, architecture
        self.layouts, self.called = set(), set()

    def recipe(self, equations, size):
        layout = layout_for(equations, size, [self.architecture])
        self.layouts.add(layout)
        command = *self.compiler, *FLAGS, f"-I{HERE}", f"-I{build.NATIVE}", *layout.flags()
        shim = "".join((HERE / name).read_text() for name in ("cuda_runtime.h", "library.cc"))
        sources = (str(HERE / "library.cc"),)
        return build.Recipe("cpu", command, sources, cell_header(equations), shim)

    def forward(self, target, *args):
        return cuda.forward(self._emulated(target), *args)

    def backward(self, target, *args):
        return cuda.backward(self._emulated(target), *args)

    def _emulated(self, target):
        def name(symbol):
            self.called.add(symbol)
            return target(f"emulated_{symbol}")

        return name

"""The ways applications use `iree.runtime`, for the tests of `capture`."""

import functools

import iree.runtime as rt
import numpy as np

import iree_replay
from iree_replay.compiler import targets
from iree_replay.compiler.tool import Compiler
from iree_replay.runtime import devices, transfer
from iree_replay.workflows import jobs
from tests.support import PROGRAMS

COUNTER = PROGRAMS / "mutable_global_initializer.mlir"
IN_PLACE = PROGRAMS / "inplace_output_arg.mlir"
MATMUL = PROGRAMS / "async_coarse_fences.mlir"
ASYNC = "--iree-execution-model=async-external"
FAIL = '%no = arith.constant false\ncf.assert %no, "it fails"\n'
ONES = np.ones(4, np.float32)
SECOND = 10**9


@functools.cache
def vmfb(source, device="local-task", *flags):
    text = source.encode() if isinstance(source, str) else source.read_bytes()
    name = "module.mlir" if isinstance(source, str) else source.name
    return Compiler().compile(text, name, targets.choose(device, flags).flags)


def load(source, device="local-task", *flags):
    return rt.load_vm_flatbuffer(vmfb(source, device, *flags), driver=device)


def calls(path):
    with iree_replay.open_bundle(path) as bundle:
        return [
            tuple([np.array(each).tolist() for each in group] for group in (c.arguments, c.results))
            for c in bundle.calls
        ]


def limits(path):
    return "\n".join(jobs.show(path).limits)


def listed(*items):
    variants = rt.VmVariantList(len(items))
    for item in items:
        variants.push_ref(item)
    return variants


class Fenced:
    """An application's way to call an asynchronous function."""

    def __init__(self, source, name, uri="local-task", *flags):
        config = rt.Config(uri)
        self.device = config.device
        self.module = rt.VmModule.copy_buffer(config.vm_instance, vmfb(source, uri, *flags))
        self.context = rt.VmContext(config.vm_instance, [*config.default_vm_modules, self.module])
        self.function = self.module.lookup_function(name)

    def fence(self):
        return rt.HalFence.create_at(self.device.create_semaphore(0), 1)

    def view(self, array):
        return rt.asdevicearray(self.device, np.float32(array))._buffer_view

    def read(self, view):
        return transfer.download(devices.adopt(self.device), view).array.tolist()

    def submit(self, *views, wait):
        done, outputs = self.fence(), rt.VmVariantList(1)
        self.context.invoke(self.function, listed(*views, wait, done), outputs)
        return done, outputs

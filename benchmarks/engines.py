"""Each engine as a function from a network's name to rows that are ready to be timed."""

import copy
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import clmlc
from benchmarks.names import (
    ADRENO_DEFAULTS,
    ADRENO_HALF,
    CNNS,
    CUDNN,
    CUDNN_HALF,
    DEVICE_DEFAULTS,
    DEVICE_HALF,
    NATIVE,
    SELFIE,
    TUNED,
)
from benchmarks.networks import RECORDS, inputs_of, model_file, torch_network
from benchmarks.torch_speedups import FusedAttention, fold_batch_norms
from clmlc.files import cache_directory
from clmlc.runtime.timing import Timing, time_calls

_MILLISECONDS_A_PASS = 60
_SPELL_OUT_ATTENTION = ("maxvit_t", "levit", "swin_t")


@dataclass
class Row:
    engine: str
    run: Callable[[], np.ndarray]
    """From arrays on the host to an array on the host."""
    launches: int | None = None
    device_bytes: int | None = None
    timer: Callable[[int], Timing] | None = None

    def milliseconds(self) -> float:
        runs = max(int(_MILLISECONDS_A_PASS / time_calls(self.run, 3).median_ms), 3)
        return (self.timer(runs) if self.timer else time_calls(self.run, runs)).median_ms


def reference(name: str, seed: int = 0) -> np.ndarray:
    """onnxruntime's answer; for the TFLite file, that of clmlc's NumPy interpreter."""
    if name == SELFIE:
        from clmlc.frontends import import_model

        function = import_model(model_file(name))
        return next(iter(clmlc.ir.interpret(function, inputs_of(name, seed)).values()))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model_file(name), options, ["CPUExecutionProvider"])
    return session.run(None, inputs_of(name, seed))[0]


def clmlc_rows(name: str) -> Iterator[Row]:
    inputs, records = inputs_of(name), RECORDS / f"{name}.jsonl"
    on_gpu = clmlc.workspace().device.kind != "cpu"
    variants = {DEVICE_DEFAULTS: {"target": "opencl"}}
    if on_gpu:
        variants[ADRENO_DEFAULTS] = {"target": "opencl -device=adreno"}
        variants[DEVICE_HALF] = {**variants[DEVICE_DEFAULTS], "precision": "float16"}
        variants[ADRENO_HALF] = {**variants[ADRENO_DEFAULTS], "precision": "float16"}
    if on_gpu and records.exists():
        variants[TUNED] = {"target": "opencl", "tuning": records}
        variants[NATIVE] = {**variants[TUNED], "device": "native"}
    for engine, options in variants.items():
        module = clmlc.compile(model_file(name), **options)
        size = module.peak_memory
        row = Row(engine, partial(module, *inputs.values()), len(module.steps), size)
        if engine == NATIVE:
            # The runner times itself, so that the pipe to it does not count.
            row.timer = partial(module.benchmark, inputs)
        yield row


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """cuDNN chooses its algorithms by timing them, which another search would disturb."""
    # The first convolution loads the library, and that need not wait.
    torch.nn.Conv2d(1, 1, 3).cuda()(torch.ones(1, 1, 3, 3).cuda())
    with (cache_directory() / "benchmarks" / "cudnn.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


def cudnn_rows(name: str) -> Iterator[Row]:
    """Batch norm folded, TF32 off, algorithms searched, one CUDA graph, pinned transfers."""
    if name == SELFIE or not torch.cuda.is_available():
        return
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    network, arrays = torch_network(name), list(inputs_of(name).values())
    fold_batch_norms(network.cuda(), [torch.from_numpy(array).cuda() for array in arrays])
    # Tensor cores want the channels last.
    half = copy.deepcopy(network).half().to(memory_format=torch.channels_last)
    for layer in half.modules():
        # LeViT would go on using the biases that it gathered in float32.
        getattr(layer, "attention_bias_cache", {}).clear()
    modes = (nullcontext, FusedAttention)[: 1 + (name in _SPELL_OUT_ATTENTION)]
    for engine, own in ((CUDNN, network), (CUDNN_HALF, half)):
        runs = [_graphed(own, arrays, mode()) for mode in modes]
        yield Row(engine, runs[-1], timer=partial(_fastest, runs))


def _fastest(runs: list[Callable[[], np.ndarray]], count: int) -> Timing:
    return min((time_calls(run, count) for run in runs), key=lambda timing: timing.median_ms)


def _graphed(
    network: torch.nn.Module, arrays: list[np.ndarray], mode: AbstractContextManager
) -> Callable[[], np.ndarray]:
    staged = [torch.from_numpy(array).pin_memory() for array in arrays]
    on_device, graph = [tensor.cuda() for tensor in staged], torch.cuda.CUDAGraph()
    dtype = next(network.parameters()).dtype

    def forward() -> torch.Tensor:
        with mode:
            inputs = (x.to(dtype) if x.is_floating_point() else x for x in on_device)
            return network(*inputs).float().contiguous()

    torch.cuda.synchronize()
    with _one_at_a_time(), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward()
    with torch.cuda.graph(graph):
        output = forward()
    result = output.cpu().pin_memory()

    # The graph reads the weights and the biases, so they must live as long as this function.
    def run(owner: object = forward) -> np.ndarray:
        for array, pinned, tensor in zip(arrays, staged, on_device, strict=True):
            pinned.numpy()[...] = array
            tensor.copy_(pinned, non_blocking=True)
        graph.replay()
        result.copy_(output, non_blocking=True)
        torch.cuda.synchronize()
        return result.numpy().copy()

    return run


def tinygrad_rows(name: str) -> Iterator[Row]:
    """Its ONNX runner under its JIT, on OpenCL, with no search."""
    if name.removesuffix("_batch16") not in CNNS:
        return
    os.environ["DEV"] = "CL"
    from tinygrad import Device, GlobalCounters, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    if Device["CL"].device_name.strip() != clmlc.workspace().device.name:
        raise RuntimeError(f"tinygrad chose another device: {Device['CL'].device_name}")
    runner, array = OnnxRunner(model_file(name)), inputs_of(name)["input"]
    compiled = TinyJit(lambda x: runner({"input": x})["output"].realize())

    def run() -> np.ndarray:
        return compiled(Tensor(array).realize()).numpy()

    for _ in range(3):
        GlobalCounters.reset()
        run()
    yield Row("tinygrad", run, GlobalCounters.kernel_count, GlobalCounters.mem_used)


ENGINES = {"clmlc": clmlc_rows, "cudnn": cudnn_rows, "tinygrad": tinygrad_rows}

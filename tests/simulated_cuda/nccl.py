"""NCCL's manners, over gloo. A collective returns at once, and a dead peer causes no error."""

import queue
import threading
import time
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.simulated_cuda import library

# A test may set these: how long an abort takes to free anything, and the next collective's error.
abort_seconds = 0.0
next_error = None

BUFFER_BYTES = 1 << 20
# Larger messages take another algorithm, which has buffers of its own.
_SMALL_BYTES = 1 << 16
_NO_TYPE = (torch.int16, torch.uint16, torch.complex64, torch.complex128)
_ERRORS = {
    "ncclUnhandledCudaError": ("unhandled cuda error", "Call to CUDA function failed."),
    "ncclInternalError": ("internal error", "Internal check failed."),
    "ncclInvalidUsage": ("invalid usage", "This usually reflects invalid usage of NCCL library."),
    "ncclRemoteError": ("remote process exited or there was a network error", "A call failed."),
}


def error_of(kind, last=""):
    """Worded as torch does."""
    short, long = _ERRORS[kind]
    return dist.DistBackendError(
        f"NCCL error in: ProcessGroupNCCL.cpp, {short} (run with NCCL_DEBUG=INFO for details), "
        f"NCCL version 2.28.9\n{kind}: {long}\nLast error:\n{last}"
    )


class Work(dist.Work):
    def __init__(self, done, tensors):
        super().__init__()
        self._done, self._tensors = done, tensors

    def wait(self, timeout=None):
        """Only the current stream waits."""
        torch.cuda.current_stream(self._tensors[0].device).wait_event(self._done)
        return True

    def is_completed(self):
        return self._done.query()


class Communicator:
    """Its public methods are those of a ProcessGroup."""

    def __init__(self, gloo):
        self._gloo = gloo
        self._stream = None
        self._connected = set()
        self._queue = queue.SimpleQueue()
        self._open = {}
        self._lock, self._is_aborted = threading.Lock(), False
        threading.Thread(target=self._serve, name="nccl", daemon=True).start()

    def allreduce(self, tensors, opts=None):
        def all_reduce(sent, received):
            self._gloo.allreduce([received.copy_(sent)], opts or dist.AllreduceOptions()).wait()

        return self._launch(tensors[0], tensors[0], all_reduce)

    def broadcast(self, tensors, opts):
        def broadcast(sent, received):
            self._gloo.broadcast(received.copy_(sent), getattr(opts, "rootRank", opts)).wait()

        tensor = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        return self._launch(tensor, tensor, broadcast)

    def all_gather_single(self, whole, own, opts=None):
        def all_gather(sent, received):
            self._gloo._allgather_base(received.view(-1), sent.view(-1)).wait()

        return self._launch(own, whole, all_gather)

    def allgather(self, outputs, inputs, opts=None):
        whole = inputs[0].new_empty((len(outputs[0]), *inputs[0].shape))
        (work := self.all_gather_single(whole, inputs[0])).wait()
        for output, part in zip(outputs[0], whole, strict=True):
            output.copy_(part)
        return work

    def reduce_scatter_single(self, own, whole, opts):
        def reduce_scatter(sent, received):
            self._gloo.allreduce(sent, opts.reduceOp).wait()
            received.view(-1).copy_(sent.view(self._gloo.size(), -1)[self._gloo.rank()])

        return self._launch(whole, own, reduce_scatter)

    def all_to_all_single(self, incoming, outgoing, rows_in, rows_out, opts=None):
        def all_to_all(sent, received):
            self._gloo.alltoall_base(received, sent, rows_in, rows_out).wait()

        return self._launch(outgoing, incoming, all_to_all)

    def all_gather_single_coalesced(self, wholes, owns, opts=None):
        return [self.all_gather_single(*pair) for pair in zip(wholes, owns, strict=True)][-1]

    _allgather_base, alltoall_base = all_gather_single, all_to_all_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device="cuda")])
        work._done.synchronize()
        return work

    def abort(self):
        """What was pending ends, and leaves garbage. Freeing the buffers waits for the card."""
        time.sleep(abort_seconds)
        with self._lock:
            self._is_aborted = True
            for number in list(self._open):
                self._end(number, None)
        library().sim_wait_until_idle()

    def _launch(self, source, target, run):
        for tensor in (source, target):
            self._check(tensor)
        self._connect(run.__name__, source)
        self._stream.wait_stream(torch.cuda.current_stream(source.device))
        # Another thread could not write to inference tensors, and would take that for a death.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            number = torch.ops.simulated.begin_collective([source], [target])
            sent, twin = torch.ops.simulated.twin(source).clone(), torch.ops.simulated.twin(target)
            received = torch.empty_like(twin)
        with self._lock:
            self._open[number] = twin
            if self._is_aborted:
                self._end(number, None)
        self._queue.put((number, run, sent, received))
        return Work(self._stream.record_event(), [source, target])

    def _check(self, tensor):
        if self._is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        if next_error:
            raise error_of(next_error)
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")
        if tensor.dtype in _NO_TYPE:
            raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
        self._stream = self._stream or torch.cuda.Stream(tensor.device)
        if tensor.device != self._stream.device:
            raise RuntimeError(f"This rank has used {self._stream.device}, not {tensor.device}.")

    def _connect(self, name, tensor):
        """At each algorithm's first use, in memory that torch has left."""
        algorithm = name, name == "all_reduce" and tensor.nbytes > _SMALL_BYTES
        if algorithm not in self._connected:
            if torch.cuda.mem_get_info(tensor.device)[0] < BUFFER_BYTES:
                raise error_of("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'")
            self._connected.add(algorithm)

    def _serve(self):
        is_broken = False
        while True:
            number, run, sent, received = self._queue.get()
            is_broken = is_broken or not self._has_run(number, run, sent, received)
            with self._lock:
                if is_broken:
                    library().sim_end_collective(number, True)
                elif number in self._open:
                    self._end(number, received)
            del run, sent, received

    def _has_run(self, number, run, sent, received):
        with suppress(RuntimeError):
            if library().sim_reaches(number):
                run(sent, received)
                return True
        # A receive that times out closes the connections, so the peers' collectives stick too.
        with suppress(RuntimeError):
            self._gloo.recv_anysource([torch.zeros(1)], 1 << 20).wait(timedelta(milliseconds=1))
        return False

    def _end(self, number, received):
        twin = self._open.pop(number)
        with torch.inference_mode():
            twin.fill_(113) if received is None else twin.copy_(received)
        library().sim_end_collective(number, False)


class ProcessGroupNCCL(dist.ProcessGroup):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._register_backend(torch.device("cuda"), self.BackendType.NCCL, self.gloo)
        self.communicator = Communicator(self.gloo)

    def getBackendName(self):
        return "nccl"

    def _set_sequence_number_for_group(self):
        pass


def _divert(name):
    """On the base class, where a program that wraps the methods of all groups finds them."""
    usual = getattr(dist.ProcessGroup, name, None)

    def call(group, *args, **kwargs):
        if isinstance(group, ProcessGroupNCCL):
            return getattr(group.communicator, name)(*args, **kwargs)
        return usual(group, *args, **kwargs)

    setattr(dist.ProcessGroup if usual else ProcessGroupNCCL, name, call)


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    for name in vars(Communicator):
        if not name.startswith("_") or name.endswith("_base"):
            _divert(name)

"""The markers are identities, and `streams` follows them."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.support.samples import results_and_gradients, samples
from torch_bridge import _streams

ops = torch.ops.q7x2
begin, end = ops._internal_mark_region_begin, ops._internal_mark_region_end
copy, bind, record = ops._internal_copy_region, ops._internal_wait_and_bind, ops._internal_record


def marked(x):
    y = end(begin(x, 0) ** 3, 0)
    return bind(copy(y, 0), 1, [record(y, 0)]) * x


def assert_is_the_fourth_power(fn, device="cpu"):
    x = torch.arange(6.0, device=device, requires_grad=True)
    y = fn(x)
    assert y.tolist() == (x**4).tolist()
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == (4 * x**3).tolist()


def test_nothing_is_copied(device):
    x = torch.ones(4, 6, device=device).T[1:]
    token = record(x, 0)
    assert (token.shape, token.dtype) == ((), torch.int64)
    for y in (begin(x, 0), end(x, 0), copy(x, 0), bind(x, 1, [token])):
        assert (y.data_ptr(), y.shape, y.stride()) == (x.data_ptr(), x.shape, x.stride())


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch_bridge.streams])
def test_values_and_gradients_are_unchanged(device, context):
    with context():
        assert_is_the_fourth_power(marked, device)
        assert_is_the_fourth_power(lambda x: checkpoint(marked, x, use_reentrant=False), device)


def test_they_survive_compilation_in_order(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(marked, fullgraph=True, backend=backend)
    assert_is_the_fourth_power(compiled, device)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as recording:
        assert_is_the_fourth_power(compiled, device)
    calls = [x.name for x in recording.events() if x.name.startswith("q7x2::")]
    assert calls == [*["q7x2::_mark"] * 3, "q7x2::_token", "q7x2::_mark"]


def test_bad_arguments():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="stream_id must not be negative"):
        bind(x, -1, [])
    with pytest.raises(TypeError, match="deps must be tokens"):
        bind(x, 1, [x])


def test_built_in_ops_give_the_same_results_on_a_side_stream(device):
    args, kwargs = samples(device)["gated_rmsnorm"][0]
    wanted = results_and_gradients(torch_bridge.gated_rmsnorm, args, kwargs)
    with torch_bridge.streams():
        bound = lambda x, *rest: torch_bridge.gated_rmsnorm(bind(x, 1, []), *rest)  # noqa: E731
        got = results_and_gradients(bound, args, kwargs)
    assert all(map(torch.equal, got, wanted))


class PretendStream:
    """Knows which ops are sure to have finished before the next one that it is given."""

    device = torch.device("cpu")

    def __init__(self, number):
        self.number, self.past = number, set()

    def record_event(self):
        return [set(self.past)]

    def wait_event(self, event):
        self.past |= event[0]

    def wait_stream(self, other):
        self.past |= other.past


class PretendGpu(TorchDispatchMode):
    """`launches` has each op's stream, and the ops that it has waited for."""

    def __init__(self):
        super().__init__()
        self.streams = [PretendStream(number) for number in range(3)]
        self.current, self.launches = self.streams[0], {}

    @contextlib.contextmanager
    def use(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.pointwise in op.tags:
            name = op.overloadpacket.__name__
            self.launches[name] = self.current.number, set(self.current.past)
            self.current.past.add(name)
        return op(*args, **kwargs or {})


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu()
    monkeypatch.setattr(_streams, "_on_gpu", lambda x: x.ndim > 0)
    monkeypatch.setattr(_streams, "_side_stream", lambda device, number: gpu.streams[number])
    monkeypatch.setattr(_streams, "_hold", lambda tensors, stream: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu.current)
    monkeypatch.setattr(torch.cuda, "stream", gpu.use)
    return gpu


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_op_waits_for_what_it_needs_and_no_more(gpu, mode):
    with mode(), gpu:
        x, other = torch.ones(4).neg(), torch.ones(4)
        with torch_bridge.streams():
            x.abs()
            bound = bind(x, 1, [])
            side = bound.view(2, 2).sin()
            bound.cos()
            bind(other, 2, [record(side, 1)]).tan()
            x.exp_()
            bind(x, 1, []).log()
        x.sqrt()
    assert gpu.launches == {
        "neg": (0, set()),
        "abs": (0, {"neg"}),
        "sin": (1, {"neg"}),
        "cos": (0, {"neg", "abs"}),
        "tan": (2, {"neg", "sin"}),
        "exp_": (0, {"neg", "abs", "cos", "sin"}),
        "log": (1, {"neg", "abs", "cos", "sin", "exp_"}),
        "sqrt": (0, {"neg", "abs", "cos", "sin", "exp_", "tan", "log"}),
    }


def launch_unseen(gpu):
    gpu.launches["unseen"] = gpu.current.number, set(gpu.current.past)
    gpu.current.past.add("unseen")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.data_ptr(),
        lambda x: x.__dlpack__(),
        lambda x: getattr(x, "__cuda_array_interface__", None),
        torch.empty_like,
    ],
)
def test_a_kernel_that_is_no_op_runs_between_the_others(gpu, prepare):
    x = torch.ones(4)
    with gpu, torch_bridge.streams():
        y = bind(x, 1, []).sin()
        prepare(y)
        launch_unseen(gpu)
        bind(y, 1, []).cos()
        bind(x, 2, []).tan()
    assert gpu.launches["unseen"] == (0, {"sin"})
    assert [gpu.launches[x] for x in ("cos", "tan")] == [(n, {"sin", "unseen"}) for n in (1, 2)]


def test_a_backward_pass_waits_for_all_streams(gpu):
    x, other = torch.ones((), requires_grad=True), torch.ones(4)
    x.register_hook(lambda _: launch_unseen(gpu))
    x.register_hook(lambda _: bind(other, 1, []).cos().sum())
    with gpu, torch_bridge.streams():
        bind(other, 1, []).sin()
        x.backward()
    assert (gpu.launches["unseen"], gpu.launches["cos"][0]) == ((0, {"sin"}), 0)


def columns():
    """Their running sum takes one thread each, and so many milliseconds on an idle card."""
    return torch.randint(3, (400_000, 32), device="cuda").float()


@pytest.mark.gpu
def test_two_streams_overlap_and_give_the_same_results():
    def fn(a, b):
        a, b = bind(a, 1, []).cumsum(0), bind(b, 2, []).cumsum(0)
        return bind(a, 0, [record(a, 1), record(b, 2)]) + b

    def run(context):
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
            with context():
                result = fn(a, b)
            torch.cuda.synchronize()
        kernels = [x for x in recording.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        sums = sorted(kernels, key=lambda x: x.time_range.elapsed_us())[-2:]
        overlap = min(x.time_range.end for x in sums) - max(x.time_range.start for x in sums)
        return result, len({x.device_resource_id for x in sums}), overlap

    a, b = columns(), columns()
    with torch_bridge.streams():
        fn(a, b)  # Loading a kernel, or asking the driver for memory, may wait for the card.
    wanted, streams, overlap = run(contextlib.nullcontext)
    assert (streams, overlap > 0) == (1, False)
    got, streams, overlap = run(torch_bridge.streams)
    assert (streams, overlap > 0) == (2, True)
    assert torch.equal(got, wanted)


@pytest.mark.gpu
def test_a_bare_triton_kernel_waits_and_is_waited_for():
    import triton
    import triton.language as tl

    @triton.jit
    def double(x):
        places = x + tl.arange(0, 32)
        tl.store(places, 2 * tl.load(places))

    def fn(x):
        sums = bind(x, 1, []).cumsum(0)
        x.cumsum(0).cumsum(0)  # Then the current stream is the late one.
        double[(1,)](sums[-1])
        first = bind(sums, 1, [])[-1].clone()
        sums = bind(x, 1, []).cumsum(0)
        double[(1,)](sums[-1])
        return torch.stack([first, sums[-1]])

    x = columns()
    wanted = fn(x)
    for _ in range(3):
        with torch_bridge.streams():
            got = fn(x)
        assert torch.equal(got, wanted)


def drop_an_input_of_a_busy_stream(slow, ones):
    x = ones * 1
    bind(slow, 1, []).cumsum(0)
    y = bind(x, 1, []) * 1
    del x
    return y, [ones * 7 for _ in range(4)]


def drop_a_result_that_a_busy_stream_reads(slow, ones):
    x = bind(ones, 1, []) * 1
    slow.cumsum(0)
    y = x * 1
    del x
    return y, [bind(ones, 1, []) * 7 for _ in range(4)]


@pytest.mark.gpu
@pytest.mark.parametrize("protected", [True, False])
@pytest.mark.parametrize(
    "fn", [drop_an_input_of_a_busy_stream, drop_a_result_that_a_busy_stream_reads]
)
def test_memory_is_not_reused_too_early(monkeypatch, fn, protected):
    if not protected:
        monkeypatch.setattr(_streams, "_hold", lambda tensors, stream: None)
    slow, ones = columns(), torch.ones(1 << 24, device="cuda")
    torch.cuda.empty_cache()
    right = []
    for _ in range(3):
        with torch_bridge.streams():
            y = fn(slow, ones)[0]
        right.append(torch.equal(y, ones))
    assert all(right) == protected

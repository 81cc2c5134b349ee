"""What each of two gloo ranks checks. `test_distributed.py` starts them."""

import copy
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import torch_bridge
from tests.support.samples import map_tensors, samples, tensors_of

# The dimension of each sample's tensors that is cut, in order. None is replicated.
CUTS = {
    ("chunk_gated_delta_rule", 1, "batch"): [0, 0, 0, 0, 0, 0, None],
    ("chunk_gated_delta_rule", 1, "heads"): [2, 2, 2, 2, 2, 1, None],
    ("recurrent_gated_delta_rule", 1, "heads of a pool"): [2, 2, 2, 2, 2, 1, None],
    ("causal_conv1d", 0, "channels"): [2, 0, 0, 2, None],
    ("causal_conv1d_update", 2, "channels before columns"): [2, 1, 0, 0, None, None],
    ("fused_gdn_gating", 0, "heads"): [2, 2, 2, 2, None, None],
    ("gated_rmsnorm", 0, "heads"): [2, 2, None],
    ("apply_padding_mask", 0, "batch"): [0, 0],
    ("split_qkv_rmsnorm_rope", 1, "batch"): [0, None, None, None, None],
}


def close(got, wanted):
    whole = got.full_tensor() if isinstance(got, DTensor) else got
    torch.testing.assert_close(whole, wanted, rtol=1e-4, atol=1e-5)


def spread(mesh, call, cuts):
    supply = iter(cuts)

    def one(x):
        dim = next(supply)
        placement = Replicate() if dim is None else Shard(dim)
        return distribute_tensor(x.detach().clone(), mesh, [placement]).requires_grad_(
            x.requires_grad
        )

    return map_tensors(one, call)


def compare(mesh, name, index, cuts, op=None):
    """Holds a call on DTensors against one on whole tensors. Returns its output and its traffic."""
    plain = samples("cpu", length=6)[name][index]
    sharded = spread(mesh, plain, cuts)
    with CommDebugMode() as traffic:
        got = tensors_of((op or getattr(torch_bridge, name))(*sharded[0], **sharded[1]))
    wanted = tensors_of(getattr(torch_bridge, name)(*plain[0], **plain[1]))
    for results in (got, wanted):
        if results[0].requires_grad:
            sum(x.sin().sum() for x in results).backward()
    for x, y in zip(got + tensors_of(sharded), wanted + tensors_of(plain), strict=True):
        close(x, y)  # An input too, since a pool is updated.
        if y.is_leaf and y.grad is not None:
            close(x.grad, y.grad)
    return got[0], traffic.get_total_counts()


def dtensors_stay_sharded(mesh):
    for (name, index, _), cuts in CUTS.items():
        out, collectives = compare(mesh, name, index, cuts)
        assert out.placements == (Shard(cuts[0]),) and collectives == 0, name


def other_shardings_are_gathered(mesh):
    out, _ = compare(mesh, "gated_rmsnorm", 0, [3, 3, 0])
    assert out.placements == (Replicate(),)
    x = torch.randn(3, 4)  # Three rows do not divide.
    uneven = distribute_tensor(x, mesh, [Shard(0)])
    close(torch_bridge.gated_rmsnorm(uneven, uneven), torch_bridge.gated_rmsnorm(x, x))


def a_plain_tensor_is_replicated(mesh):
    x, weight = torch.randn(4, 4), torch.randn(4, requires_grad=True)
    rows = distribute_tensor(x, mesh, [Shard(0)])
    got, wanted = (
        torch.autograd.grad(torch_bridge.gated_rmsnorm(y, y, weight).sum(), weight)[0]
        for y in (rows, x)
    )
    close(got, wanted)


def dtensors_compile_and_infer(mesh):
    (x, z, weight), _ = samples("cpu", length=6)["gated_rmsnorm"][0]
    args, _ = spread(mesh, ((x, z, weight), {}), [2, 2, None])
    wanted = torch_bridge.gated_rmsnorm(x, z, weight)
    compiled = torch.compile(torch_bridge.gated_rmsnorm, backend="aot_eager", fullgraph=True)
    close(got := compiled(*args), wanted)
    close(*(torch.autograd.grad(y.sum(), w)[0] for y, w in ((got, args[2]), (wanted, weight))))
    with torch.inference_mode():
        close(torch_bridge.gated_rmsnorm(*args), wanted)


def a_pool_that_is_cut_by_slots_raises(mesh):
    call = samples("cpu", length=6)["causal_conv1d_update"][1]
    args, kwargs = spread(mesh, call, [0, 0, None, None, 0])
    with pytest.raises(ValueError, match=r"state is a pool, .* must be replicated or sharded"):
        torch_bridge.causal_conv1d_update(*args, **kwargs)
    with pytest.raises(TypeError, match="got a DTensor"):
        torch_bridge.to_jax(args[0])


def losses(model, x, target, **options):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1.0), []
    for _ in range(3):
        loss = (model(x, **options)[0] - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


def trains_as_one_process(wrap, along_time=False):
    layer = torch_bridge.nn.GatedDeltaNet(
        8, num_k_heads=1, num_v_heads=2, head_k_dim=8, head_v_dim=4
    )
    x, target = torch.randn(2, 2, 12, 8)
    wanted, rank = losses(copy.deepcopy(layer), x, target), dist.get_rank()
    x, target = (each.chunk(2, dim=int(along_time))[rank] for each in (x, target))
    got = losses(wrap(layer), x, target, group=dist.group.WORLD if along_time else None)
    dist.all_reduce(got)
    assert wanted[-1] < 0.99 * wanted[0]
    close(got / 2, wanted)


def ddp(mesh):
    trains_as_one_process(DistributedDataParallel)


def ddp_and_fsdp_along_time(mesh):
    for wrap in (DistributedDataParallel, lambda layer: fully_shard(layer, mesh=mesh)):
        trains_as_one_process(wrap, along_time=True)


def fsdp(mesh):
    trains_as_one_process(lambda layer: fully_shard(layer, mesh=mesh))


CHECKS = [
    dtensors_stay_sharded,
    other_shardings_are_gathered,
    a_plain_tensor_is_replicated,
    dtensors_compile_and_infer,
    a_pool_that_is_cut_by_slots_raises,
    ddp,
    ddp_and_fsdp_along_time,
    fsdp,
]

if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(mesh)
            print("passed", check.__name__)
        except Exception:
            traceback.print_exc()
    dist.destroy_process_group()

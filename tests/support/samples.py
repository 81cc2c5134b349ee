"""Small calls of every built-in torch op."""

import torch

LAYER_ONLY = ("_causal_conv1d_split", "_gdn_gates", "_mixer_step", "_row_products", "_rule_summary")

RESUMED = "chunk_gated_delta_rule", 5  # Neither XLA nor the definition has its layout of a state.


def samples(device, batch=2, length=21, count=2, dtype=torch.float32, seed=0):
    """Lists of `(args, kwargs)` by the op's name. Floats require a gradient where they can."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, dtype=dtype, grad=True):
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad)

    def uniform(low, high, *shape, grad=True):
        values = low + (high - low) * torch.rand(shape, generator=generator)
        return values.to(device).requires_grad_(grad)

    def rule(grad=True):
        q, k = (normal(batch, length, 2, 16, grad=grad) for _ in "qk")
        g, beta = (uniform(low, low + 1, batch, length, 4, grad=grad) for low in (-1, 0))
        return (q, k, normal(batch, length, 4, 32, grad=grad)), {
            "g": g,
            "beta": beta,
            "normalize_qk": True,
        }

    def packed(call, *state_shape):
        state = normal(batch * count, *state_shape, dtype=torch.float32)
        return call[0], call[1] | {
            "initial_state": state,
            "cu_seqlens": offsets,
            "output_final_state": True,
        }

    def conv(grad=True):
        return normal(batch, length, 24, grad=grad), normal(24, 4, grad=grad), normal(24, grad=grad)

    def gates():
        return normal(batch, length, 4), normal(batch, length, 4), normal(4), normal(4)

    def rope(rotary_dim, tokens, *parameters, **options):
        qkv, cache = normal(batch, length, 8 * 32), normal(30, rotary_dim, grad=False)
        positions = torch.randint(30, tokens, generator=generator).to(device)
        heads = {"num_q_heads": 4, "num_kv_heads": 2}
        return (qkv, cache, positions), heads | {name: normal(32) for name in parameters} | options

    def ragged(key_width=24):
        lengths = torch.randint(length + 1, (batch,), generator=generator).to(device)
        return normal(batch * length, 24), normal(key_width), lengths

    offsets = (
        torch.randint(length + 1, (batch, count + 1), generator=generator).sort().values.to(device)
    )
    slots = torch.arange(batch, 0, -1, device=device).where(
        torch.arange(batch, device=device) != 1, -1
    )
    step, pool = rule(grad=False), normal(batch + 2, 4, 16, 32, grad=False)
    (x, *parameters), (still_x, *still_parameters) = conv(), conv(grad=False)
    ids = (torch.arange(length, device=device) >= offsets[:, 1:2]).long() + 1
    raw = {"g": normal(batch, length, 4, 16), "a_log": normal(4), "dt_bias": normal(4, 16) - 3}
    raw["dt_bias"] = raw["dt_bias"].detach().requires_grad_()
    numbers = torch.arange(batch * count, device=device)
    in_pool = {
        "cu_seqlens": offsets,
        "state_indices": numbers.where(numbers != 1, -1),
        "start_indices": (numbers % 2 * (batch * count + 1) - 1),
    }
    snapshots = {"snapshot_at": numbers * 0, "snapshot_indices": numbers * 0 - 1}
    by_token = {
        "state_indices": torch.arange(batch * length, device=device).view(batch, length) - 3
    }
    by_token["start_indices"] = torch.full((batch,), -1, device=device)
    speculation = {"num_drafts": 2, "state_layout": "cw"}

    def pooled(call, slots, *state_shape, **indices):
        return call[0], call[1] | indices | {
            "initial_state": normal(slots, *state_shape, grad=False)
        }

    def resumed(call):
        """Five tokens are pending in each slot, with gates below 0."""
        pool = -normal(batch * count + 1, 4, 3712, dtype=torch.float32, grad=False).abs() / 8
        pool[..., -1] = 5
        options = {"state_layout": "resumable", "batch_invariant": True}
        return call[0], call[1] | in_pool | options | {"initial_state": pool}

    def in_tree(call):
        parents = torch.arange(count, device=device).expand(batch, count) // 2
        return call[0], call[1] | {"parents": parents.where(numbers[:count] > 0, -1)}

    def layer_step(rows):
        sizes = (batch, length, 192), (batch, length, 4, 32), *[(batch, length, 4)] * 2
        sizes += (192, 4), (4,), (4,), (32,), (rows, 3, 192), (rows, 4, 16, 32)
        return tuple(normal(*size, grad=False) for size in sizes)

    return {
        "chunk_gated_delta_rule": [
            rule(),
            packed(rule(), 4, 16, 32),
            (rule()[0], rule()[1] | raw | {"lower_bound": -5.0}),
            pooled(
                rule(False), batch * count + 1, 4, 32, 16, state_layout="vk", **in_pool, **snapshots
            ),
            in_tree(packed(rule(), 4, 16, 32)),
            resumed(rule(False)),
            in_tree((rule()[0], rule()[1] | {"cu_seqlens": offsets})),
        ],
        "recurrent_gated_delta_rule": [
            packed(rule(), 4, 16, 32),
            (step[0], step[1] | {"initial_state": pool, "state_indices": slots}),
        ],
        "causal_conv1d": [
            packed((conv(), {}), 3, 24),
            pooled((conv(False), {}), batch * count + 1, 3, 24, **in_pool, **snapshots),
            in_tree(packed((conv(), {}), 3, 24)),
        ],
        "_causal_conv1d_split": [
            (conv(), {"parts": (4, 4, 16)}),
            pooled((conv(False), {"parts": (4, 4, 16)}), batch * length, 3, 24, **by_token),
        ],
        "_mixer_step": [(layer_step(batch), {}), (layer_step(batch * count + 1), in_pool)],
        "_row_products": [(tuple(normal(*x, 24, grad=False) for x in ((1, 1), (40,), (3,))), {})],
        "_rule_summary": [(step[0], step[1] | {"cu_seqlens": offsets, "reverse": True})],
        "causal_conv1d_update": [
            ((x, normal(batch, 3, 24), *parameters), {}),
            (
                (still_x, normal(batch + 2, 3, 24, grad=False), *still_parameters),
                {"state_indices": slots},
            ),
            (
                (still_x[:, :2], normal(batch + 2, 24, 5, grad=False), *still_parameters),
                {"state_indices": slots, "num_accepted_tokens": slots % 3 + 1} | speculation,
            ),
            ((x, normal(batch, 24, 3), *parameters), {"state_layout": "cw"}),
        ],
        "fused_gdn_gating": [
            (rule()[0][:2], dict(zip(("b", "a", "a_log", "dt_bias"), gates(), strict=True)))
        ],
        "_gdn_gates": [(gates(), {"beta_scale": 2.0})],
        "gated_rmsnorm": [
            ((normal(batch, length, 4, 32), normal(batch, length, 4, 32), normal(32)), {})
        ],
        "apply_padding_mask": [
            ((normal(batch, length, 24), (uniform(0, 1, batch, length + 3) > 0.3).long()), {})
        ],
        "cu_seqlens_from_segment_ids": [((ids, 2), {})],
        "split_qkv_rmsnorm_rope": [
            rope(32, (batch, length), "q_weight", "k_weight"),
            rope(12, (length,), "q_weight", "q_bias", weight_offset=1.0, interleaved=True),
        ],
        "parametric_attention": [
            (ragged(5), {"keys": normal(batch * length, 5), "logit_clip": 2.0})
        ],
        "parametric_attention_pool": [(ragged(), {})],
        "patch_embed": [
            ((normal(batch + 1, 3, 9, 6), normal(24, 3, 2, 2), normal(24)), {}),
            (
                (normal(batch, 1, 2, 6, 24), normal(128, 1, 2, 6, 12)),
                {"precision": "tf32x3", "flatten": False},
            ),
        ],
        "round_tf32": [((normal(batch, length),), {"ties": "away"})],
    }


def sample_ids():
    """All but those of `round_tf32`, which has no kernel to compile."""
    calls = {name: x for name, x in samples("cpu").items() if name != "round_tf32"}
    return [(name, index) for name, x in calls.items() for index in range(len(x))]


def tensors_of(tree):
    return [x for x in torch.utils._pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def map_tensors(function, tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


def results_and_gradients(function, args, kwargs):
    """All results, and then the gradients of a fixed, uneven weighting of them."""
    results = tensors_of(function(*args, **kwargs))
    inputs = [x for x in tensors_of((args, kwargs)) if x.requires_grad]
    if not inputs:
        return results
    weights = [
        torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype) for x in results
    ]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, inputs, weights))]

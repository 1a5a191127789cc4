"""Lets the unmodified SGLang 0.5.23 wheel run a drafter on a CPU, without compiled kernels.

This file supplies two things: the index bookkeeping that SGLang leaves to sgl_kernel, and attention for the
speculative passes. The models, the weight loader, the scheduler, the draft loop and the counters are SGLang's own.
It drafts chains only (--speculative-eagle-topk 1). On a CPU, SGLang verifies EAGLE-3 greedily at any temperature.
cpu_blocks.py adds what only the block drafters need.
"""

import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

Tensor = Any  # torch is imported late, since every Python process of the server loads this file


# The kernels write their results in place. `table[row, position]` is the KV cache slot of a request's token.
def _spans(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Yield each request's part of the table, and that part's place in a flat list of all the requests' slots."""
    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        yield table[row, start:end], slice(offset, offset + end - start)
        offset += end - start


def _write_slots(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int) -> None:
    for part, place in _spans(table, rows, starts, ends):
        part.copy_(slots[place])


def _read_slots(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int) -> None:
    for part, place in _spans(table, rows, starts, ends):
        slots[place] = part


def _read_draft_slots(
    rows: Tensor, table: Tensor, lengths: Tensor, slots: Tensor, width: int, topk: int, steps: int
) -> None:
    _read_slots(rows, table, lengths, lengths + topk * steps, slots.view(-1), width)


def _build_chain(*arguments: Any) -> None:
    """Fill in the draft tree for a chain, in which each draft sees the earlier drafts and has a single child."""
    import torch

    _, _, lengths, mask, positions, index, child, sibling, _, _, width, _ = arguments
    requests = len(lengths)
    depth = torch.arange(width)
    mask[: requests * width * width] = (depth[:, None] >= depth).flatten().repeat(requests)
    positions.copy_((lengths[:, None] + depth).flatten())
    index.copy_(torch.arange(requests * width).view(requests, width))
    child[:, :-1] = depth[1:]
    child[:, -1] = -1
    sibling[:] = -1


def _verify_chain(**given: Tensor) -> None:
    """Accept each request's drafts up to the first wrong draft.

    Column 0 of `candidates` is already committed. A draft is right if the target chose that token one column earlier.
    """
    chosen = given["target_predict"]
    accepted = (given["candidates"][:, 1:] == chosen[:, :-1]).cumprod(dim=1).sum(dim=1)
    given["accept_token_num"].copy_(accepted)
    for request, count in enumerate(accepted.tolist()):
        kept = given["retrive_index"][request, : count + 1]
        given["accept_index"][request, : count + 1] = kept
        given["predicts"][kept] = chosen[request, : count + 1].to(given["predicts"].dtype)


def _fill_bonus_tokens(tokens: Tensor, counts: Tensor, bonus: Tensor, width: int) -> None:
    bonus.copy_(tokens.reshape(-1, width).gather(1, counts.long()[:, None] - 1)[:, 0])


def _copy_cache(_pointers: Tensor, _strides: Tensor, destinations: Tensor, sources: Tensor) -> None:
    """Allow the copy of a slot onto itself that SGLang makes at start-up. Only a draft tree needs real copies."""
    if not destinations.equal(sources):
        raise NotImplementedError("This shim drafts chains only, and cannot move KV cache entries.")


KERNELS = {
    "assign_req_to_token_pool_cpu": _write_slots,
    "assign_extend_cache_locs_cpu": _read_slots,
    "assign_draft_cache_locs_contiguous_cpu": _read_draft_slots,
    "build_tree_kernel_efficient_cpu": _build_chain,
    "verify_tree_greedy_cpu": _verify_chain,
    "fill_bonus_tokens_cpu": _fill_bonus_tokens,
    "copy_all_layer_kv_cache_cpu": _copy_cache,
}


def _attend(backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, lengths: Tensor) -> Tensor:
    """Store k and v, then compute attention. It is causal, except in a layer that lets a block see itself whole.

    Every request brings the same number of new tokens, and `lengths` counts each request's tokens including those.
    """
    import torch

    pool = backend.token_to_kv_pool
    location = import_module("sglang.srt.mem_cache.memory_pool").KVWriteLoc(batch.out_cache_loc)
    pool.set_kv_buffer(layer, location, k, v)
    queries = q.reshape(len(lengths), -1, layer.tp_q_head_num, layer.qk_head_dim)
    keys, values = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
    table, out = backend.req_to_token_pool.req_to_token, []
    by_request = queries.transpose(1, 2).float().split(1)  # attention is three times as fast in float32 as in bfloat16
    for query, row, length in zip(by_request, batch.req_pool_indices.tolist(), lengths.tolist(), strict=True):
        slots = table[row, :length]
        attended = torch.nn.functional.scaled_dot_product_attention(
            query,
            keys.index_select(0, slots).float().transpose(0, 1)[None],
            values.index_select(0, slots).float().transpose(0, 1)[None],
            attn_mask=_mask(queries.shape[1], length, layer.sliding_window_size, layer.attn_type.name == "DECODER"),
            scale=layer.scaling,
            enable_gqa=True,
        )
        out.append(attended)
    return torch.cat(out).transpose(1, 2).reshape(-1, layer.tp_q_head_num * layer.v_head_dim).to(q.dtype)


@lru_cache(4096)
def _mask(queries: int, length: int, window: int | None, causal: bool) -> Tensor:
    """Return the mask to add to the scores of the last `queries` tokens. A window of None or -1 means no window."""
    import torch

    distance = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    visible = (distance >= (0 if causal else -queries)) & (distance <= (length if window in (None, -1) else window))
    return torch.where(visible, 0.0, -torch.inf).float()


def _add_speculative_passes(module: Any) -> None:
    """Add the target's verify pass and the drafter's extend pass, which SGLang's torch_native attention lacks.

    The decode pass is replaced with a faster version, because it takes most of a real model's time.
    """
    stock = module.TorchNativeAttnBackend.forward_extend

    def forward_extend(self: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *a: Any, **kw: Any) -> Any:
        if batch.forward_mode.is_target_verify():  # only here does seq_lens leave the new tokens out
            return _attend(self, q, k, v, layer, batch, batch.seq_lens + batch.spec_info.draft_token_num)
        if batch.forward_mode.is_draft_extend_v2():
            return _attend(self, q, k, v, layer, batch, batch.seq_lens)
        return stock(self, q, k, v, layer, batch, *a, **kw)

    def forward_decode(self: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *_: Any, **__: Any) -> Any:
        return _attend(self, q, k, v, layer, batch, batch.seq_lens)

    module.TorchNativeAttnBackend.forward_extend = forward_extend
    module.TorchNativeAttnBackend.forward_decode = forward_decode


def _add_draft_backends(module: Any) -> None:
    """Let drafters use torch_native attention, which SGLang does not offer them."""
    backend: Any = import_module("sglang.srt.layers.attention.torch_native_backend").TorchNativeAttnBackend

    class DraftStep(backend):  # type: ignore[misc]
        def __init__(self, runner: Any, drafted: int) -> None:
            super().__init__(runner)
            self.drafted = drafted

        def forward_decode(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, *_: Any, **__: Any) -> Tensor:
            return _attend(self, q, k, v, layer, batch, batch.seq_lens + self.drafted)

    class DraftChain:
        def __init__(self, factory: Any) -> None:
            if factory.topk != 1:
                raise NotImplementedError("This shim drafts chains only. Pass --speculative-eagle-topk 1.")
            steps = range(1, factory.speculative_num_steps)
            self.attn_backends = [DraftStep(factory.draft_model_runner, drafted) for drafted in steps]

        def init_forward_metadata(self, batch: Any) -> None:
            """A chain's masks are causal, so there is nothing to prepare."""

    module.DraftBackendFactory.create_decode_backend = lambda factory: DraftChain(factory)
    module.DraftBackendFactory.create_draft_extend_backend = lambda factory: backend(factory.draft_model_runner)


def _skip_latent_attention(module: Any) -> None:
    """Replace multi-head latent attention (MLA), which torch_native attention lacks, with zeros.

    The result is exact for lab/kimi_shaped.py, whose attention weights are all zero.
    """

    def forward(self: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        if self.o_proj.weight.any():
            raise NotImplementedError("This shim cannot compute MLA.")
        return hidden_states * 0

    module.DeepseekV2AttentionMLA.forward = forward


PATCHES = {
    **import_module("cpu_blocks").PATCHES,
    "sglang.srt.models.deepseek_v2": _skip_latent_attention,
    "sglang.srt.layers.attention.torch_native_backend": _add_speculative_passes,
    "sglang.srt.speculative.draft_utils": _add_draft_backends,
}


class _PatchAfterImport:
    """Applies each patch when its module is imported. Importing SGLang up front would slow down every process."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install() -> None:
    vars(sys.modules["sgl_kernel"]).update(KERNELS)
    sys.meta_path.insert(0, _PatchAfterImport())

"""Give the tests what they hold ranks against: one unpartitioned process, and the ranks' raw buffers."""

import copy
import math

import peft
import torch
from transformers import AutoModelForCausalLM

import nbkit

engine = None  # in a function that runs on a rank, this is the rank's own


def single_process(ranks):
    """Return the setup's model with no DeepSpeed, in fp32."""
    setup = ranks.setup
    torch.manual_seed(setup.seed)
    model = setup.model() if callable(setup.model) else AutoModelForCausalLM.from_pretrained(setup.source)
    if setup.lora:
        torch.manual_seed(setup.seed)
        model = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(setup.lora.arguments())))
    return model.float().train()


def backward(model, ranks):
    """Run backward on the ranks' batches put together, and return the loss."""
    batches = ranks.run("batch")[:: ranks.setup.tp]
    model.zero_grad()
    loss = model(**{key: torch.cat([part[key] for part in batches]) for key in batches[0]}).loss
    loss.backward()
    return loss.item()


def train(model, ranks, steps):
    """Take AdamW steps. Returns the losses, the gradient norms and the optimizer."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=ranks.setup.lr or 1e-3, weight_decay=0)
    losses, norms = [], []
    for _ in range(steps):
        losses.append(backward(model, ranks))
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, ranks.setup.max_grad_norm or 1.0).item())
        optimizer.step()
    return losses, norms, optimizer


def rebuild(ranks):
    """Rebuild every parameter from each rank's raw buffers cut by the table's ranges. Checks that they tile it once."""

    def cut():
        table = nbkit.local_partitions(engine)
        weights, pieces, at = dict(engine.module.named_parameters()), {}, 0
        # Stages 1 and 2 update one flat buffer, in which shards lie in the order of the weights in memory.
        for row in sorted(table.itertuples(), key=lambda row: weights[row.parameter].data_ptr()):
            weight = weights[row.parameter]
            if hasattr(weight, "ds_tensor"):
                assert weight.ds_tensor.numel() == row.shard_numel + row.padding
                pieces[row.parameter] = weight.ds_tensor[: row.shard_numel]
            elif row.sharded:
                (flat,) = engine.optimizer.optimizer.param_groups[0]["params"]
                pieces[row.parameter], at = flat[at : at + row.shard_numel], at + row.shard_numel
            else:
                pieces[row.parameter] = weight.flatten()
        return pieces

    pieces, whole = ranks.run(cut), {}
    for name, rows in ranks.partitions().groupby("parameter"):
        slices = []
        for _, part in rows.groupby("tp_rank"):
            shape = part.tp_shape.iloc[0]
            values, owners = torch.zeros(math.prod(shape)), torch.zeros(math.prod(shape))
            for row in part.itertuples():
                values[row.shard_start : row.shard_start + row.shard_numel] = pieces[row.global_rank][name]
                owners[row.shard_start : row.shard_start + row.shard_numel] += 1
            assert part.dp_rank.tolist() == list(range(len(part))), name
            assert (owners == (1 if part.sharded.all() else len(part))).all(), name
            slices.append(values.view(shape))
        if rows.tp_dim.isna().all():
            assert all(torch.equal(other, slices[0]) for other in slices), name
        whole[name] = slices[0] if rows.tp_dim.isna().all() else torch.cat(slices, int(rows.tp_dim.iloc[0]))
        assert whole[name].shape == rows.full_shape.iloc[0], name
    return whole


def held_bytes(ranks):
    """Return the floating-point memory alive in each rank, less buffers that belong to no parameter."""

    def count():
        import gc

        gc.collect()
        zero = engine.optimizer
        gradients = [p.grad for p in engine.module.parameters()]
        tensors = [o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)]
        tensors += gradients + [t.grad for t in tensors if t.is_leaf]
        scratch = [getattr(zero, f"temp_grad_buffer_for_{where}_offload", None) for where in ("cpu", "gpu")]
        scratch += [*engine.module.buffers(), *getattr(zero, "param_buffer_of_bit16_for_cpu_offload_groups", [])]
        scratch.append(getattr(zero, "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer", None))  # older releases
        for bucket in getattr(zero, "ipg_buckets", {}).values():
            scratch += bucket.buffer if isinstance(bucket.buffer, list) else [bucket.buffer]

        def storages(tensors):
            real = [t for t in tensors if t is not None and t.is_floating_point() and t.dim() and not t.is_meta]
            return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in real}

        left_out = storages(scratch)
        return sum(size for address, size in storages(tensors).items() if address not in left_out)

    return ranks.run(count)


def check_bytes(ranks):
    """Assert that the byte columns add up to the tensor memory that is alive in each rank."""
    columns = ["param_bytes", "grad_bytes", "optimizer_bytes"]
    listed = ranks.partitions().groupby("global_rank")[columns].sum().sum(axis=1)
    padding = 5 * 4 * 2 * ranks.world_size  # a flat group is padded to twice the ranks, and there are up to 5 buffers
    for in_table, held in zip(listed, held_bytes(ranks), strict=True):
        assert 0 <= held - in_table <= padding, (held, in_table)


def assert_near(found, expected, tolerance, what):
    assert (found.float() - expected).norm() / expected.norm() < tolerance, what


def figures_of(tensor):
    """Return `stats`' figures of a whole tensor."""
    values = tensor.detach().double().flatten()
    finite = values[values.isfinite()]
    sizes = [finite.norm(), finite.mean(), finite.std(correction=0), finite.abs().max()]
    return [size.item() for size in sizes] + [(finite == 0).sum().item(), len(values) - len(finite)]


def check_stats(ranks, what, tensors, tolerance):
    """Assert that `stats` has the figures of these whole tensors, by name, and none for any other parameter."""
    table = ranks.stats(what).set_index("parameter")
    assert set(table.index[table.norm.notna()]) == set(tensors), what
    for name, tensor in tensors.items():
        norm, average, deviation, abs_max, zeros, nonfinite = figures_of(tensor)
        row = table.loc[name]
        assert (row.numel, row.nonfinite) == (tensor.numel(), nonfinite), (what, name)
        if tolerance < 1e-9:
            assert row.zeros == zeros, (what, name)
        elif norm < 1e-3 * table.norm.max():
            continue  # mostly rounding, as the gradient of a key's bias is
        found = [row.norm / math.sqrt(row.numel), row.average, row.deviation, row.abs_max]
        expected = [norm / math.sqrt(row.numel), average, deviation, abs_max]
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * expected[0], msg=f"{what} {name}")
    return table


def check_against_one_process(ranks, steps=3):
    """Assert that the table, `gather`, `stats` and some steps agree with one process. Ends after a backward."""
    model = single_process(ranks)
    exact = ranks.setup.dtype == "fp32"
    tolerance = 2e-3 if exact else 0.2
    whole = rebuild(ranks)
    assert whole.keys() == dict(model.named_parameters()).keys()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(whole[name], weight.data, rtol=0 if exact else 1e-2, atol=0 if exact else 1e-6)
    table = ranks.partitions().drop_duplicates("parameter").set_index("parameter")
    assert table.trainable.to_dict() == {name: p.requires_grad for name, p in model.named_parameters()}
    check_bytes(ranks)
    check_stats(ranks, "weight", dict(model.named_parameters()), 1e-12 if exact else 1e-2)

    losses, norms, optimizer = train(model, ranks, steps)
    taken = ranks.train(steps)
    torch.testing.assert_close(taken.loss.tolist(), losses, rtol=0, atol=2e-5 if exact else 1e-2)
    torch.testing.assert_close(taken.grad_norm.tolist(), norms, rtol=1e-3 if exact else 3e-2, atol=0)
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    sample = (trained[1], trained[-4], trained[-1])
    for name, weight in sample:
        assert_near(ranks.gather(name), weight.data, tolerance, name)
        # Adam's update hides a wrong gradient scale; its first moment does not.
        assert_near(ranks.gather(name, "exp_avg"), optimizer.state[weight]["exp_avg"], tolerance, name)
    check_bytes(ranks)

    ranks.run("engine.backward(engine(**batch).loss)")
    check_bytes(ranks)
    assert ranks.partitions().grad_bytes.sum() > 0
    backward(model, ranks)
    for name, weight in sample:
        assert_near(ranks.gather(name, "grad"), weight.grad, tolerance, name)
        assert_near(ranks.gather(name, "fp32"), weight.data, tolerance, name)
    check_stats(ranks, "fp32", dict(trained), tolerance)
    check_stats(ranks, "exp_avg", {name: optimizer.state[weight]["exp_avg"] for name, weight in trained}, tolerance)
    check_stats(ranks, "grad", {name: weight.grad for name, weight in trained}, tolerance)

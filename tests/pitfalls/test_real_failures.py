"""Make pitfalls happen in the real libraries, diagnose what they print, and then try the catalogue's fix."""

import pytest

import nbkit
from nbkit.pitfalls import diagnose, explain
from nbkit.pitfalls.match import catalogue

PRELUDE = """
import copy, contextlib, datetime, transformers
from transformers.integrations import HfDeepSpeedConfig, unset_hf_deepspeed_config
unset_hf_deepspeed_config()
from torch import nn
torch.manual_seed(0)
Gathered = deepspeed.zero.GatheredParameters
x, ids = torch.ones(2, 8, device=device), torch.ones(1, 4, dtype=torch.long, device=device)

def config(stage=3, zero={}, **more):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000, **zero}
    optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "optimizer": optimizer, **more}

def start(model=None, optimizer=None, **settings):
    model = model or nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = optimizer and optimizer(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(**settings))[0]

def step(engine, x=x):
    engine.backward(engine(x).sum())
    engine.step()

def whole(module):
    with Gathered(list(module.parameters())):
        return torch.cat([p.detach().flatten() for p in module.parameters()])

def trains(engine, x=x):  # a step changes the weights, to the same finite values on both ranks
    before = whole(engine)
    step(engine, x)
    after = whole(engine).float()
    dist.broadcast(on_rank_0 := after.clone(), 0)
    return bool(after.isfinite().all()) and after.equal(on_rank_0) and not after.equal(before.float())

def gathered_if(fixed, module):
    return Gathered(list(module.parameters()), modifier_rank=0, enabled=fixed)

def llama():
    return transformers.AutoModelForCausalLM.from_pretrained(tiny)

class Branches(nn.ModuleList):
    def forward(self, x):
        return self[rank](x)
"""
# A pitfall; code that fails while `fixed` is false; and what is true on every rank after it ran with `fixed` true.
CASES = [
    (
        "load-into-partitioned",
        "saved = nn.Linear(8, 8); start(m := nn.Linear(8, 8))\n"
        "with gathered_if(fixed, m): m.load_state_dict(saved.state_dict())",
        "whole(m).equal(whole(saved))",
    ),
    (
        "deepcopy-partitioned",
        "with deepspeed.zero.Init(config_dict_or_path=config()): m = nn.Linear(8, 8)\n"
        "with gathered_if(fixed, m): twin = copy.deepcopy(m)\n"
        "step(e := start(nn.Sequential(m, twin)))",
        "whole(m).allclose(whole(twin), atol=0.003) and trains(e)",  # a step of Adam moves each by 0.001
    ),
    *(
        (
            "ungathered-access",
            f"m = nn.{module}; expected = {use}; start(m)\nwith gathered_if(fixed, m): got = {use}",
            "got.equal(expected)",
        )
        for module, use in [
            ("Embedding(8, 8)", "nn.functional.embedding(ids, m.weight)"),
            ("Conv1d(2, 2, 1)", "torch.conv1d(x, m.weight)"),
            ("Linear(8, 8)", "x @ m.weight"),
            ("Linear(8, 8)", "torch.addmm(x, x, m.weight)"),
            ("LayerNorm(8)", "torch.layer_norm(x.cumsum(1), [8], m.weight)"),
            ("LayerNorm(8)", "m.weight * x"),
        ]
    ),
    (
        "empty-checkpoint",
        "e = start(nn.Linear(8, 8), zero={'stage3_gather_16bit_weights_on_model_save': fixed})\n"
        "state = e.module.state_dict()\n"
        "if fixed: e.save_16bit_model(folder); dist.barrier(); state = torch.load(f'{folder}/pytorch_model.bin')\n"
        "(loaded := nn.Linear(8, 8)).load_state_dict(state)",
        "whole(loaded).equal(whole(e))",
    ),
    *(
        (
            "init-on-placeholder",
            f"start(m := nn.{module}); plain = nn.{module}; torch.manual_seed(rank)\n"
            f"with gathered_if(fixed, m): {initialise.format('m')}\n"
            f"torch.manual_seed(0); {initialise.format('plain')}",
            "whole(m)[:64].equal(plain.weight.flatten())",
        )
        for module, initialise in [
            ("Linear(8, 8)", "nn.init.xavier_uniform_({}.weight)"),
            ("Embedding(8, 8, 0)", "{}.reset_parameters()"),
        ]
    ),
    (
        "rank0-only-collective",
        "e = start()\nif fixed or rank == 0: e.save_checkpoint(folder)\n"
        "if fixed: (resumed := start()).load_checkpoint(folder)",
        "whole(resumed).equal(whole(e))",
    ),
    (
        "divergent-modules",
        "m = nn.Sequential(Branches([nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))]))\n"
        "if fixed: deepspeed.utils.set_z3_leaf_modules(m, [Branches])\n"
        "expected = m(x); got = start(m)(x)",
        "got.allclose(expected, atol=1e-6)",
    ),
    (
        "generate-desync",
        "m, length = llama(), {'min_new_tokens': 1 + rank, 'max_new_tokens': 1 + rank}\n"
        "expected = m.generate(ids, **length, synced_gpus=False)\n"
        "start(m, zero={'stage3_max_reuse_distance': 0, 'stage3_prefetch_bucket_size': 0})\n"
        "got = m.generate(ids, **length, synced_gpus=fixed)",
        "got.equal(expected)",
    ),
    (
        "loss-scale-floor",
        "type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True\n"
        "e = start(stage=2, fp16={'enabled': not fixed, 'initial_scale_power': 1}, bf16={'enabled': fixed})\n"
        "large = (1e6 * x).to(e.module[0].weight.dtype)\n"
        "for _ in range(5): step(e, large)",
        "e.skipped_steps == 0 and trains(e, large)",
    ),
    (
        "batch-size",
        "e = start(gradient_accumulation_steps=1, **{} if fixed else {'train_batch_size': 6})",
        "e.train_batch_size() == 4 and trains(e)",
    ),
    (
        "trainer-config-mismatch",
        "ds = config(train_micro_batch_size_per_gpu='auto' if fixed else 3)\n"
        "args = transformers.TrainingArguments(folder, per_device_train_batch_size=5, use_cpu=True, deepspeed=ds)\n"
        "args.hf_deepspeed_config.trainer_config_finalize(args, None, 1)",
        "args.hf_deepspeed_config.config['train_micro_batch_size_per_gpu'] == 5",
    ),
    (
        "unresolved-auto",
        "step(e := start(stage=0, gradient_clipping=0.5 if fixed else 'auto'))",
        "e.gradient_clipping() == 0.5 and trains(e)",
    ),
    ("unresolved-auto", "e = start(train_batch_size=4 if fixed else 'auto')", "trains(e)"),
    (
        "offload-client-optimizer",
        "offload = {'offload_optimizer': {'device': 'cpu', 'pin_memory': False}}\n"
        "step(e := start(None, torch.optim.AdamW, zero=offload, zero_force_ds_cpu_optimizer=not fixed))",
        "e.zero_cpu_offload() and trains(e)",
    ),
    (
        "device-map",
        "expected = whole(llama()); kept = HfDeepSpeedConfig(config())\n"
        "m = transformers.AutoModelForCausalLM.from_pretrained(tiny, **{} if fixed else {'device_map': 'cpu'})",
        "m.lm_head.weight.numel() == 0 and whole(m).equal(expected)",
    ),
    (
        "resize-embeddings",
        "start(m := nn.Linear(8, 8))\nvocab_size = (m.weight.ds_shape if fixed else m.weight.shape)[0]\n"
        "got = m(x).view(-1, vocab_size)",
        "got.shape == (2, 8)",
    ),
    ("no-sync", "e = start(stage=2)\nwith contextlib.nullcontext() if fixed else e.no_sync(): step(e)", "trains(e)"),
    ("fractional-bucket", "e = start(zero={'stage3_prefetch_bucket_size': 57 if fixed else 0.9 * 8 * 8})", "trains(e)"),
    (
        "free-active-param",
        "e = start(m := nn.Linear(8, 8))\n"
        "def look(*_):\n    with Gathered(m.weight): pass\n"
        "if not fixed: m.register_forward_pre_hook(look)\n"
        "step(e); look()",
        "trains(e)",
    ),
    ("rejected-config-key", "e = start(**{'fp16' if fixed else 'bf16': {'loss_scale': 0}})", "trains(e)"),
    ("rejected-config-key", "e = start(**{} if fixed else {'amp': {}})", "trains(e)"),
]
WITH_TESTS_OF_THEIR_OWN = {"cpu-adam-build", "world-size-resume", "ignored-config-key"}  # the last in test_check.py


@pytest.fixture(scope="module")
def ranks():
    with nbkit.launch(device="cpu") as ranks:
        yield ranks


def run(ranks, code, folder, fixed=False):
    given = f"fixed, folder, tiny = {fixed}, {str(folder)!r}, {str(nbkit.tiny('tiny-llama'))!r}"
    try:
        ranks.run(given + PRELUDE)
    except nbkit.RankError:  # the last failure stopped them
        ranks.restart().run(given + PRELUDE)
    ranks.run(f"{code}\nNone", timeout=100)


def diagnoses(error):
    return [match.id for match in diagnose(error)]


@pytest.mark.slow
@pytest.mark.parametrize(("pitfall", "code", "proof"), CASES, ids=[pitfall for pitfall, *_ in CASES])
def test_the_real_error_is_named_and_the_fix_works(ranks, tmp_path, pitfall, code, proof):
    with pytest.raises(nbkit.RankError) as failure:
        run(ranks, code, tmp_path)
    assert pitfall in explain(str(failure.value)), str(failure.value)[-1500:]
    assert diagnoses(f"DeepSpeed\n{failure.value}")[0] == pitfall  # a cell's own frames need not name it
    run(ranks, code, tmp_path, fixed=True)
    assert ranks.run(proof) == [True, True]


def test_the_catalogue_calls_reproduced_just_what_a_test_or_a_notebook_reproduces():
    entries = catalogue()["pitfall"]
    in_notebooks = {name for name, entry in entries.items() if "notebook" in entry}
    in_tests = {pitfall for pitfall, *_ in CASES} | WITH_TESTS_OF_THEIR_OWN
    assert {name for name, entry in entries.items() if entry["reproduced"]} == in_notebooks | in_tests


def test_transformers_prints_the_empty_shapes_beside_its_error(ranks, tmp_path, capsys):
    code = "start(m := llama()); m.save_pretrained(folder); dist.barrier(); type(m).from_pretrained(folder)"
    with pytest.raises(nbkit.RankError) as failure:
        run(ranks, code, tmp_path)
    assert "empty-checkpoint (possible)" in explain(str(failure.value))
    printed = capsys.readouterr()
    assert [(m.id, m.confidence != "possible") for m in diagnose(printed.out + printed.err)] == [
        ("empty-checkpoint", True)
    ]


@pytest.mark.slow
def test_cpu_adam_without_a_compiler(launch, tmp_path):
    ranks = launch(world_size=1, device="cpu")
    # Set on the rank: a changed TORCH_* in this process would cost a cold start.
    ranks.run(f"import os; os.environ.update(CXX='false', TORCH_EXTENSIONS_DIR={str(tmp_path)!r})")
    with pytest.raises(nbkit.RankError) as failure:
        ranks.run("deepspeed.ops.adam.DeepSpeedCPUAdam([torch.zeros(1)])")
    assert diagnoses(failure.value) == ["cpu-adam-build"]


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "then"), [(2, 1), (3, 3)])
def test_resuming_on_another_number_of_ranks(launch, tmp_path, stage, then):
    ranks = launch(device="cpu")
    run(ranks, f"step(e := start(stage={stage})); e.save_checkpoint(folder)", tmp_path)
    ranks.switch(world_size=then)
    with pytest.raises(nbkit.RankError) as failure:
        run(ranks, f"start(stage={stage}).load_checkpoint(folder)", tmp_path)
    assert diagnoses(failure.value) == ["world-size-resume"]


@pytest.mark.parametrize(
    "code",
    [
        "if rank == 0: dist.barrier()",
        "group = dist.new_group(); dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3), group)\n"
        "if rank == 0: dist.barrier(group)\nelse: __import__('time').sleep(1)",
    ],
    ids=["nbkit's verdict", "gloo's timeout"],
)
@pytest.mark.slow
def test_a_bare_hang_lists_each_candidate(ranks, tmp_path, code):
    with pytest.raises(nbkit.RankError) as failure:
        run(ranks, code, tmp_path)
    assert set(diagnoses(failure.value)) == {"rank0-only-collective", "divergent-modules", "generate-desync"}


@pytest.mark.parametrize("code", ["x @ x", "'a' > 1", "nn.Linear(3, 3).load_state_dict(nn.Linear(2, 2).state_dict())"])
def test_an_ordinary_mistake_beside_an_engine_is_no_pitfall(ranks, tmp_path, code):
    with pytest.raises(nbkit.RankError) as failure:
        run(ranks, f"start()\n{code}", tmp_path)
    assert explain(str(failure.value)) == ""

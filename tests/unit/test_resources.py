"""Settings, precisions and memory arithmetic, for machines unlike this one too."""

import os
from types import SimpleNamespace

import pytest
import torch

from triton_lm.api.errors import SetupError
from triton_lm.api.settings import Settings, parse_device_map, parse_max_memory
from triton_lm.api.stamp import Stamp
from triton_lm.devices import machine
from triton_lm.devices.memory.plan import Card
from triton_lm.executor.cache_spec import PagedSpec, RecurrentSpec
from triton_lm.executor.startup import capacity
from triton_lm.loading import placement
from triton_lm.loading.loaded import LoadedModel
from triton_lm.quantization.precision import Precision, choose_precision

GIB = 1 << 30
HEADER = {"format_version": "1", "contract": "native"}
CPU, FP16 = torch.device("cpu"), Precision("fp16", torch.float16)
EMPTY_CARD = Card(20 * GIB, 20 * GIB)


def test_parameters_are_read_as_people_type_them():
    typed = {"checkpoint": "a/b", "prefix_cache": " False", "max_queue": "7 ", "precision": "int8 "}
    stamp = Stamp.from_parameters({**HEADER, "EXECUTION_ENV_PATH": "x", **typed})
    assert stamp.source == Settings(
        checkpoint="a/b", prefix_cache=False, max_queue=7, precision="int8"
    )
    assert Stamp.from_parameters(stamp.to_parameters()) == stamp
    assert parse_max_memory("0=1.5GiB, cuda:1:2GB,cpu=512MiB") == {
        0: 3 << 29,
        1: 2 * 10**9,
        "cpu": 1 << 29,
    }
    assert parse_device_map('{"a": "cuda:1", "b": "disk"}') == {"a": 1, "b": "disk"}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"format_version": "2"}, "format_version is '2'.*upgrade"),
        ({"precison": "fp16"}, "nearest known name is precision"),
        ({"precision": "fp8"}, "precision must be one of auto, .* got 'fp8'"),
        ({"kv_cache_memory": "lots"}, "kv_cache_memory must be a size"),
        ({"max_sequences": "0"}, "max_sequences must be an integer from 1 to 4096"),
        ({"eager": "maybe"}, "eager must be true or false"),
        ({"device_map": "tpu"}, "device_map must be auto"),
        ({"device_map": '{"a": 0, "b": 1}', "max_memory": "0=1GiB"}, "max_memory cannot limit"),
        ({"engine": "other"}, "'checkpoint' belongs in the model other"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(SetupError, match=message):
        Stamp.from_parameters({**HEADER, "checkpoint": "a/b", **parameters})


@pytest.mark.parametrize(
    ("asked", "stored", "cuda", "bf16", "name", "dtype"),
    [
        ("auto", torch.bfloat16, False, True, "fp32", torch.float32),
        ("auto", torch.bfloat16, True, True, "bf16", torch.bfloat16),
        ("auto", torch.bfloat16, True, False, "fp16", torch.float16),
        ("auto", torch.float32, True, True, "fp16", torch.float16),
        ("int8", torch.bfloat16, True, True, "int8", torch.bfloat16),  # fp16 could overflow
        ("nf4", torch.bfloat16, True, True, "nf4", torch.bfloat16),
    ],
)
def test_precision_follows_the_checkpoint_and_the_card(asked, stored, cuda, bf16, name, dtype):
    assert choose_precision(asked, SimpleNamespace(dtype=stored), cuda, bf16) == Precision(
        name, dtype
    )


def test_a_quantized_checkpoint_that_names_no_dtype_computes_in_bf16():
    gpt_oss = SimpleNamespace(dtype=None, quantization_config={"quant_method": "mxfp4"})
    assert choose_precision("auto", gpt_oss, cuda=True, cuda_bf16=True).dtype == torch.bfloat16


def compressed_fp8(activations):
    scheme = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"quant_method": "fp8"}, False),
        (compressed_fp8({"num_bits": 8, "type": "float"}), False),
        (compressed_fp8(None), True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, False),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, True),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, True),  # its FP4 becomes FP8 codes
    ],
)
def test_the_config_tells_whether_activations_may_be_rounded_to_fp8(stored, expected):
    config = SimpleNamespace(dtype=torch.bfloat16, quantization_config=stored)
    assert choose_precision("auto", config, cuda=True, cuda_bf16=True).weight_only == expected


def test_bf16_is_refused_on_a_card_without_it():
    with pytest.raises(SetupError, match="this GPU has no bf16"):
        choose_precision("bf16", SimpleNamespace(), cuda=True, cuda_bf16=False)


def test_the_map_leaves_room_for_the_cache_on_each_gpu():
    settings = Settings(kv_cache_memory="4GiB", max_memory="0=30GiB,1=5GiB")
    budgets = placement.weight_budgets(
        settings, {0: 20 * GIB, 1: 20 * GIB, "cpu": 8 * GIB}, 1 << 18
    )
    assert budgets == {0: 14 * GIB - 256 * 5 * (1 << 18), 1: 5 * GIB, "cpu": 8 * GIB}


@pytest.mark.parametrize(
    ("strategy", "gib", "expected"),
    [("auto", 14, {"": 0}), ("auto", 15, "auto"), ("balanced", 1, "balanced")],
)
def test_auto_splits_only_what_does_not_fit_one_gpu(monkeypatch, strategy, gib, expected):
    monkeypatch.setattr(placement, "gpus_for", lambda settings: [0, 1])
    settings = Settings(device_map=strategy, kv_cache_memory="4GiB")
    placed = placement.place(settings, FP16, gib * GIB, 32000, lambda device: EMPTY_CARD)
    assert placed.arguments["device_map"] == expected


@pytest.mark.parametrize(
    ("strategy", "gib", "expected"),
    [("auto", 14, [0]), ("auto", 15, [0, 1, 2]), ("sequential", 20, [0, 1]), ("cuda:2", 1, [2])],
)
def test_only_gpus_that_may_get_weights_are_touched(monkeypatch, strategy, gib, expected):
    asked = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    settings = Settings(device_map=strategy, kv_cache_memory="4GiB")
    placement.place(settings, FP16, gib * GIB, 32000, lambda gpu: asked.append(gpu) or EMPTY_CARD)
    assert [device for device in asked if device != "cpu"] == expected


@pytest.mark.parametrize(("cuda", "driver"), [("12.8", 525), ("13.0", 580)])
def test_an_old_driver_is_named_with_the_one_needed(monkeypatch, cuda, driver):
    def refuse(gpu):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(SetupError, match=f"CUDA {cuda}, which needs NVIDIA driver {driver} or"):
        machine.start_cuda(0)


def test_a_card_that_is_older_than_torchs_build_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: [(7, 5), (7, 0)][gpu])
    machine.start_cuda(0)
    with pytest.raises(SetupError, match="GPU 1 is sm_70, and this torch is built for sm_75 and"):
        machine.start_cuda(1)


def test_a_trial_step_that_runs_out_of_memory_lowers_the_budget_or_names_the_flag():
    def runner(room):
        def forward(inputs):
            if len(inputs.token_ids) > room:
                raise torch.OutOfMemoryError

        loaded = LoadedModel(None, None, None, 4096, CPU, ["cpu"])
        return SimpleNamespace(forward=forward, cache_specs=(), loaded=loaded)

    tight = runner(600)
    assert capacity.fit_budget(tight, Settings(), 2048) == 512
    assert tight.loaded.fallbacks == ["steps take 512 tokens at most, as 2048 ran out of memory"]
    with pytest.raises(SetupError, match=r"a step of 2048 tokens .* lower --max-batch-tokens"):
        capacity.fit_budget(tight, Settings(max_batch_tokens=2048), 2048)
    with pytest.raises(SetupError, match="a step of 64 tokens"):
        capacity.fit_budget(runner(1), Settings(), 2048)


def test_the_tightest_device_sizes_the_cache():
    specs = PagedSpec("cuda:0", 1 << 20), PagedSpec("cuda:1", 4 << 20)

    def blocks(**settings):
        sizer = capacity.CacheSizer(specs, Settings(**settings), 8192)
        return sizer.fit({"cuda:0": 10 * GIB, "cuda:1": 10 * GIB}).num_blocks

    assert blocks() == 10 * 1024 / 4
    assert blocks(max_sequences=2) == 2 * 8192 / 16
    assert blocks(kv_cache_memory="50MiB") == 10
    with pytest.raises(SetupError, match=r"6\.00 GiB too large for cuda:1"):
        blocks(kv_cache_memory="20GiB")


@pytest.mark.parametrize(("block", "state"), [(1000, 0), (0, 70_000), (1000, 50), (10, 10**6)])
def test_each_wanted_size_holds_what_it_promises(block, state):
    specs = PagedSpec("cuda:0", block), RecurrentSpec("cuda:0", 0, state)
    sizer = capacity.CacheSizer(specs, Settings(max_sequences=8), 8192)
    for room, tokens in zip(sizer.wants("cuda:0"), (2048, 8192, 8 * 8192), strict=True):
        cache = sizer.fit({"cuda:0": room})
        assert cache.size <= room
        assert cache.longest_sequence >= tokens
        assert bool(cache.num_states) == bool(state)
    assert cache.num_states == cache.num_snapshots == (8 if state else 0)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "9000", "memory.stat": "anon 2000\nfile 6000"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.stat": "total_cache 6000\ntotal_rss 2000",
        },
    ],
)
def test_container_limits_are_respected(tmp_path, files):
    (tmp_path / "memory.max").write_text("max")
    assert machine.cpu_limit(tmp_path) == len(os.sched_getaffinity(0))
    assert machine.host_memory(tmp_path) > 9000
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (machine.cpu_limit(tmp_path), machine.host_memory(tmp_path)) == (1, 7000)

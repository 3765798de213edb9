"""How long a GPU takes over packs and over sampling. docs/internals/planner.md has the method."""

import math

from flash.core.profile import ModelShape, RowStatistics
from flash.plan.gpus import Gpu
from flash.plan.memory import activation_bytes, kv_cache_bytes_per_token, offloaded_bytes, path_bytes
from flash.plan.model_shapes import FAMILIES
from flash.plan.quantization import weight_bytes
from flash.plan.work import MOST_SEQUENCES, MOST_TRANSFORMERS_SEQUENCES, TYPICAL_TURNS, Plan, Work, state_tokens

# The shares of a GPU's peaks that are reached.
PRODUCTS = 0.62
ATTENTION = 0.31
BANDWIDTH = 0.8
# By how the layers run: the bytes moved for each byte that a layer keeps, and for each logit; the seconds that the host
# needs to launch a layer's kernels, forward and backward; and those that the GPU loses between and at the end of them.
LAYER_TRAFFIC = {"eager": 19.8, "compiled": 8.2, "fused": 1.85}
PREFILL_TRAFFIC = 1.3
LOGIT_TRAFFIC = {"eager": 50.0, "compiled": 16.0, "fused": 3.7}
LAUNCH_SECONDS = {"eager": 0.008, "compiled": 0.0047, "fused": 0.0023}
GAP_SECONDS = {"eager": 0, "compiled": 0, "fused": 0.0002}
CHUNK_SECONDS = 0.0002
# Linear attention's kernels take as long for each of a token's values as this many operations at the peak would.
STATE_OPERATIONS = 64_000
# The bytes moved for each value of a token's copy for one expert, and how much longer grouped products take.
ROUTING_TRAFFIC = 16
GROUPED_PRODUCTS = 1.25
# The shares that are left: of the products' time in fp8, quantizing included, and of the host's with CUDA graphs.
FP8_PRODUCTS = 0.75
GRAPHED_LAUNCHES = 0.2
# The host's besides, for a layer of linear attention or of experts.
LINEAR_LAUNCH_SECONDS = 0.004
EXPERTS_LAUNCH_SECONDS = 0.002
# As shares of a forward and a backward pass: the GPU's time and the host's.
RECOMPUTING = {"eager": (1.4, 2.1), "compiled": (1.4, 2.1), "fused": (1.3, 1.4)}
FORWARD = (0.4, 0.32)
# For one decoding step: the GPU's overhead for each layer; and the host's time, which overlaps the GPU's.
DECODE_LAYER_SECONDS = 44e-6
DECODE_SECONDS = 0.0023
DECODE_SEQUENCE_SECONDS = 13e-6
# The host's, to take in a request and each token of its prompt.
REQUEST_SECONDS = 0.0008
PROMPT_TOKEN_SECONDS = 2.9e-6
# The sampler's bytes a second, into sleep mode and out of it. Torch also frees its cached memory, and maps it again.
WAKING_RATE = 75e9
# Modelled, not measured: bytes a second between the GPU and the host's pageable memory.
OFFLOAD_RATE = 4e9
# Modelled, not measured; by whether the GPUs have NVLink. Bytes a second, and the seconds of one small all-reduce.
LINK = {True: 200e9, False: 12e9}
LATENCY = {True: 20e-6, False: 60e-6}
# The same between the machines of a gang, whose network nobody tells us of: Ethernet of 25 Gbit/s, with TCP.
NETWORK_RATE = 25e9 / 8
NETWORK_LATENCY = 200e-6
IMBALANCE = 1.08
# Modelled too. The bytes moved to dequantize a weight of 4 bits, and how much longer vLLM decodes with a LoRA.
DEQUANTIZING_TRAFFIC = 2.5
LORA_DECODING = 1.5
LORA_SYNC_RATE = 2e9


def training_seconds(work: Work, plan: Plan, gpu: Gpu) -> float:
    """Both passes and the update, for one step."""
    share = RECOMPUTING[work.layers(plan)] if plan.recompute else (1.0, 1.0)
    seconds = _step_passes(work, plan, gpu, work.model, share, head=work.predictions) * work.depth
    if scorings := work.scoring_passes:
        seconds += scorings * _step_passes(work, plan, gpu, work.model, FORWARD, head=0.5)
    if work.model.packs and work.layers(plan) != "fused":  # Attention copies a shared prefix for each of its branches.
        copied = max(0, work.sequences * work.length - work.step_tokens(plan.pack_tokens)) / work.gpus
        seconds += 3 * copied * work.model.layers * path_bytes(work.model) / _bandwidth(gpu)
    seconds += 2 * offloaded_bytes(work, plan, work.step_tokens(plan.pack_tokens) / work.gpus) / OFFLOAD_RATE
    return seconds + (8 * work.adapter / _link(work, gpu) if work.gpus > 1 else 0) + 0.01


def teacher_seconds(work: Work, plan: Plan, gpu: Gpu) -> float:
    """The forward pass of a teacher on the same machine, for one step."""
    teacher = work.profile.teacher
    return _step_passes(work, plan, gpu, teacher, FORWARD, head=0.5) if teacher else 0


def scoring_seconds(work: Work, plan: Plan, gpu: Gpu, shape: ModelShape, rows: RowStatistics, answer: float) -> float:
    """A forward pass over held-out cases."""
    tokens = rows.count * (rows.tokens + answer)
    trained = rows.count * (answer or rows.trained)
    pairs = rows.count * (rows.squared + 2 * rows.tokens * answer + answer**2) / 2
    return _passes(work, plan, gpu, shape, rows.count, tokens, pairs, trained / 2, FORWARD)


def sampling_seconds(work: Work, plan: Plan, gpu: Gpu, rows: int, group: int, prompt: float) -> float:
    """The weight sync, and `group` episodes for each of `rows` prompts."""
    work = work.under(plan)
    shape = work.model
    split = work.tensor_parallel
    flops = _flops(gpu)
    bandwidth = _bandwidth(gpu)
    rows = math.ceil(rows / work.samplers)
    sampled = max(1, min(work.episode_tokens, TYPICAL_TURNS * work.profile.turn_tokens * work.completions))
    if not shape.vllm:
        return _transformers_sampling_seconds(work, plan, gpu, rows, group, prompt, sampled)
    fit_kv_cache = plan.cache_tokens / (prompt / group + 0.75 * work.episode_tokens + 16 + state_tokens(shape))
    batch = min(rows * group, MOST_SEQUENCES, max(1, fit_kv_cache))
    waves = rows * group / batch
    if batch == MOST_SEQUENCES:
        waves = math.ceil(waves)
        batch = rows * group / waves

    head = shape.hidden * shape.vocabulary
    # A batch wakes more experts than one token does. A looped model's weights are read for each loop.
    stored = max(shape.parameters - shape.table_parameters, shape.active_parameters)
    weights = min(stored, batch * shape.active_parameters) + head
    products = max(2 * weights / bandwidth, 2 * batch * (shape.active_parameters + head) / flops) / split
    # The fused kernel reads a prompt once for several answers. vLLM's own finds a part of it in the GPU's cache.
    fused = work.layers(plan) == "fused"
    readers = min(group, max(1, batch / 16), 8) if fused else math.sqrt(group)
    full = shape.cached_layers / shape.layers  # The other layers read and write a state.
    read_tokens = full * (prompt / readers + work.episode_tokens / 2) + (1 - full) * 2 * state_tokens(shape)
    cache = batch * read_tokens * kv_cache_bytes_per_token(shape, split) / bandwidth
    logits = batch * shape.vocabulary * (20 if fused else 40) / bandwidth
    latency = NETWORK_LATENCY if work.nodes > 1 else LATENCY[gpu.nvlink]
    exchange = 2 * shape.layers * (latency + 4 * batch * shape.hidden / _link(work, gpu)) * (split > 1)
    device = products + cache + logits + exchange + shape.layers * DECODE_LAYER_SECONDS
    if shape.in_4_bits:
        device = LORA_DECODING * device + _dequantizing_seconds(shape, gpu)
    token = _overlapped(device, DECODE_SECONDS + batch * DECODE_SEQUENCE_SECONDS)

    read = rows * (prompt + group * (work.episode_tokens - sampled))
    prefill = read * (2 * shape.active_parameters + 2 * shape.cached_layers * shape.query * prompt) / flops / split
    prefill += read * shape.layers * activation_bytes(shape, compiled=True) * PREFILL_TRAFFIC / bandwidth
    prefill = _overlapped(prefill, (group + 1) / 2 * read * PROMPT_TOKEN_SECONDS) + rows * group * REQUEST_SECONDS
    weight_sync = 8 * shape.parameters / bandwidth + shape.layers * 0.001
    weight_sync += 2 * shape.parameters / _link(work, gpu) * (split > 1)
    sampler_bytes = 2 * shape.parameters / split + plan.cache_tokens * kv_cache_bytes_per_token(shape, split)
    waking = 0.05 + sampler_bytes / WAKING_RATE
    if shape.in_4_bits:  # The adapter goes through a file.
        weight_sync = 8 * work.adapter / LORA_SYNC_RATE
    if shape.family not in FAMILIES or shape.in_4_bits:  # Its weights wait on the host.
        waking += 2 * weight_bytes(shape, in_vllm=True) / split / LINK[False]
    return weight_sync + waking * plan.sleep + prefill + waves * sampled * token


def _transformers_sampling_seconds(
    work: Work, plan: Plan, gpu: Gpu, rows: int, group: int, prompt: float, sampled: float
) -> float:
    """Modelled, not measured. Whole batches follow each other, and the host launches each layer for each token."""
    shape = work.model
    bandwidth = _bandwidth(gpu)
    most = min(MOST_TRANSFORMERS_SEQUENCES, max(1, plan.cache_tokens // (prompt + work.episode_tokens)))
    batches = math.ceil(rows * group / most)
    batch = rows * group / batches
    stored = max(shape.parameters - shape.table_parameters, shape.active_parameters)
    weights = 2 * (min(stored, batch * shape.active_parameters) + shape.hidden * shape.vocabulary)
    # For each token, the cache is read, and copied to make room.
    cache = 3 * batch * (prompt + work.episode_tokens / 2) * 4 * shape.cached_layers * shape.key
    device = (weights + cache + 40 * batch * shape.vocabulary) / bandwidth
    device += _dequantizing_seconds(shape, gpu)
    device += 2 * stored / _link(work, gpu) * work.sharded  # Each layer is gathered again.
    host = DECODE_SECONDS + batch * DECODE_SEQUENCE_SECONDS + shape.layers * LAUNCH_SECONDS["eager"] * FORWARD[1] / 2
    read = max(rows, batches) * prompt + rows * group * (work.episode_tokens - sampled)
    return read * 2 * shape.active_parameters / _flops(gpu) + batches * sampled * _overlapped(device, host)


def step_seconds(work: Work, plan: Plan, gpu: Gpu) -> float:
    """A whole step, but for the wait for a teacher's API."""
    seconds = training_seconds(work, plan, gpu) + teacher_seconds(work, plan, gpu)
    if work.needs_reference_policy:  # The penalty gives a weight to the groups without signal too.
        seconds *= work.sampled_rows / work.rows
    if work.spec.has_rollouts:
        rows = work.steps_at_once * work.sampled_rows
        seconds += sampling_seconds(work, plan, gpu, rows, work.group, work.profile.rows.tokens) / work.steps_at_once
    return seconds


def _step_passes(work: Work, plan: Plan, gpu: Gpu, shape: ModelShape, share: tuple[float, float], head: float) -> float:
    rows = work.profile.rows
    answer = work.answer
    prompts = work.rows if shape.packs else work.sequences
    pairs = prompts * rows.squared / 2 + work.sequences * answer * (rows.tokens + answer / 2)
    tokens = work.step_tokens(plan.pack_tokens) if shape.packs else work.sequences * work.length
    return _passes(work, plan, gpu, shape, work.sequences, tokens, pairs, head * work.sequences * work.trained, share)


def _passes(
    work: Work,
    plan: Plan,
    gpu: Gpu,
    shape: ModelShape,
    sequences: int,
    tokens: float,
    pairs: float,
    trained: float,
    share: tuple[float, float],
) -> float:
    """`pairs` are those of a query and a key."""
    how = work.layers(plan, shape)
    flops = _flops(gpu)
    bandwidth = _bandwidth(gpu)
    room = work.used_room(max(plan.pack_tokens, work.profile.longest))
    count = math.ceil((min(sequences, tokens / room) if shape.packs else sequences) / work.gpus)
    layers = tokens * 4 * shape.active_parameters / flops
    if shape.experts:
        layers *= GROUPED_PRODUCTS
    elif plan.fp8 and share != FORWARD:
        layers *= FP8_PRODUCTS
    layers += tokens * shape.layers * shape.active_experts * shape.hidden * ROUTING_TRAFFIC / bandwidth
    layers += tokens * (shape.layers - shape.cached_layers) * shape.state_width * STATE_OPERATIONS / (gpu.tflops * 1e12)
    layers += (
        tokens * shape.layers * activation_bytes(shape, how != "eager", how == "fused") * LAYER_TRAFFIC[how] / bandwidth
    )
    layers += 2 * count * work.gpus * _dequantizing_seconds(shape, gpu)
    layers += pairs * shape.cached_layers * 14 * shape.query / (ATTENTION * gpu.tflops * 1e12)
    head = trained * shape.vocabulary * (4 * shape.hidden / flops + LOGIT_TRAFFIC[how] / bandwidth)
    head += trained / plan.chunk_tokens * CHUNK_SECONDS
    device = (share[0] * layers + head) * (IMBALANCE / work.gpus if work.gpus > 1 else 1)
    # Steps differ in size, so packs that just hold the mean one often need one more.
    device += share[0] * max(count, tokens / room / work.gpus + 0.5) * shape.layers * GAP_SECONDS[how]
    host = shape.layers * (LAUNCH_SECONDS[how] + EXPERTS_LAUNCH_SECONDS * bool(shape.experts))
    host = share[1] * count * (host + (shape.layers - shape.cached_layers) * LINEAR_LAUNCH_SECONDS)
    if shape is work.model and tokens / max(1, count) / work.gpus <= plan.graph_tokens:
        host *= GRAPHED_LAUNCHES
    gathering = count * share[0] * 4 * shape.parameters / _link(work, gpu) * work.sharded
    return _overlapped(max(device, gathering), host)


def _dequantizing_seconds(shape: ModelShape, gpu: Gpu) -> float:
    """For one pass through the layers."""
    return shape.in_4_bits * DEQUANTIZING_TRAFFIC * shape.active_parameters / _bandwidth(gpu)


def _overlapped(device: float, host: float) -> float:
    """Each waits for the other now and then, so the time is a little above the longer of the two."""
    return (device**4 + host**4) ** 0.25


def _link(work: Work, gpu: Gpu) -> float:
    """A ring of ranks is as fast as its slowest link."""
    return NETWORK_RATE if work.nodes > 1 else LINK[gpu.nvlink]


def _flops(gpu: Gpu) -> float:
    return PRODUCTS * gpu.tflops * 1e12


def _bandwidth(gpu: Gpu) -> float:
    return BANDWIDTH * gpu.bandwidth * 1e9

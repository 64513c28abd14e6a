"""Each kind of layer against its analytic count, and whole architectures against an unfused count."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import e2am_track as e2am
from e2am_track.profiler.formulas import FORMULAS
from tests.profiler.support import Calling, counting, llama, model_flops, unfused

pytestmark = pytest.mark.filterwarnings("ignore")


def counted(model, *inputs):
    """One batch's forward and backward FLOPs, on which a run and `profile` must agree."""
    with counting() as tally:
        for _ in range(4):
            model(*inputs).sum().backward()
    report = e2am.profile(model, *inputs)
    assert model_flops(tally) == (4 * report.forward_flops, 4 * report.backward_flops)
    assert tally.details()["flops_label"] == report.flops_label == "counted"
    return report.forward_flops, report.backward_flops


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_convolutions(rank, groups, kernel, stride, transposed, wants_input_gradient):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(2 * groups, 3 * groups, kernel, stride, groups=groups)
    data = torch.randn(2, 2 * groups, *[5] * rank, requires_grad=wants_input_gradient)
    side = 5 if transposed else (5 - kernel) // stride + 1
    forward = 2 * 2 * side**rank * kernel**rank * 2 * 3 * groups
    report = e2am.profile(layer, data)
    assert (report.forward_flops, report.backward_flops) == (forward, forward * (1 + wants_input_gradient))


def test_bilinear():
    forward, backward = counted(nn.Bilinear(3, 5, 7), torch.randn(4, 3), torch.randn(4, 5))
    assert forward == 2 * 4 * 7 * (3 * 5 + 5)
    assert backward == 2 * 4 * 7 * (3 * 5 + 3)


def test_a_sparse_product_costs_its_entries():
    edges = torch.eye(9).to_sparse()
    model = Calling(nn.Linear(4, 6), lambda layer, nodes: torch.sparse.mm(edges, layer(nodes)))
    assert counted(model, torch.randn(9, 4)) == (2 * 9 * 4 * 6 + 2 * 9 * 6,) * 2


def packed(layer, data):
    return layer(pack_padded_sequence(data, [7, 4, 2], batch_first=True))[0].data


def transformer(name, *, inputs, **settings):
    import transformers

    kind = getattr(transformers, name)
    return Calling(kind(kind.config_class(**settings)), lambda model, data: model(**dict.fromkeys(inputs, data))[0])


def lora():
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(llama(layers=2), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return Calling(adapted, lambda model, ids: model(input_ids=ids).logits)


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SEQUENCES, IDS = torch.randn(3, 7, 8), torch.arange(21).view(3, 7)
ARCHITECTURES = {
    "deep LSTM": lambda: (Calling(nn.LSTM(8, 6, 3, bidirectional=True), lambda m, x: m(x)[0]), SEQUENCES),
    "LSTM without bias": lambda: (Calling(nn.LSTM(8, 6, 2, False, True), lambda m, x: m(x)[0]), SEQUENCES),
    "projected LSTM": lambda: (Calling(nn.LSTM(8, 6, proj_size=3), lambda m, x: m(x)[0]), SEQUENCES),
    "packed LSTM": lambda: (Calling(nn.LSTM(8, 6, 2), packed), SEQUENCES),
    "GRU": lambda: (Calling(nn.GRU(8, 6, 2, bidirectional=True), lambda m, x: m(x)[0]), SEQUENCES),
    "Transformer": lambda: (Calling(nn.Transformer(8, 2, 1, 1, 12, 0.0), lambda m, x: m(x, x[:2])), SEQUENCES),
    "BERT": lambda: (transformer("BertForMaskedLM", inputs=["input_ids"], vocab_size=50, **SMALL), IDS),
    "ViT": lambda: (
        transformer("ViTForImageClassification", inputs=["pixel_values"], image_size=16, patch_size=4, **SMALL),
        torch.randn(2, 3, 16, 16),
    ),
    "T5": lambda: (
        transformer(
            "T5ForConditionalGeneration",
            inputs=["input_ids", "decoder_input_ids"],
            vocab_size=50,
            d_model=16,
            d_kv=4,
            d_ff=24,
            num_layers=1,
            num_heads=2,
        ),
        IDS,
    ),
    "LoRA": lambda: (lora(), IDS),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_cost_what_their_unfused_products_do(name):
    model, data = ARCHITECTURES[name]()
    with unfused() as forward:
        loss = model(data).sum()
    with unfused() as backward:
        loss.backward()
    assert counted(model, data) == (forward.get_total_flops(), backward.get_total_flops())

    model.eval()
    with torch.no_grad():
        expected = model(data)
    for mode in (torch.no_grad, torch.inference_mode):
        with counting() as tally, mode():
            assert torch.equal(model(data), expected)
        assert model_flops(tally) == (forward.get_total_flops(), 0)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_mixture_of_experts(experts):
    settings = {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "vocab_size": 50}
    model = transformer("MixtralForCausalLM", inputs=["input_ids"], experts_implementation=experts, **SMALL, **settings)
    per_token = 2 * (4 * 16 * 16 + 16 * 4 + 2 * 3 * 16 * 24 + 2 * 7 * 16)
    forward = 21 * (2 * per_token + 2 * 16 * 50)
    assert counted(model, IDS) == (forward, 2 * forward)


def test_the_fused_encoder_skips_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1).eval()
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    with counting() as tally, torch.no_grad():
        model(SEQUENCES, src_key_padding_mask=padding)
    assert model_flops(tally)[0] == 2 * 13 * (4 * 8 * 8 + 2 * 8 * 12) + 4 * 8 * (49 + 16 + 4)


@pytest.mark.parametrize("options", [{}, {"proj_size": 3}, {"bias": False}])
def test_cudnn_is_charged_as_the_cpu_is(options):
    """cuDNN cannot run here, so its formulas are given the arguments that it would get."""
    layer = nn.LSTM(8, 6, 2, bidirectional=True, **options)
    weights, state = layer._flat_weights, torch.zeros(4, 7, 6)
    named = {"input": SEQUENCES, "weight": weights, "hx": state, "num_layers": 2, "bidirectional": True}
    found = []
    for name in ("_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn", "miopen_rnn_backward"):
        arguments = [named.get(each.name) for each in getattr(torch.ops.aten, name).default._schema.arguments]
        found.append(FORMULAS[f"aten::{name}"](arguments, None)[0])
    assert tuple(found) == 2 * counted(Calling(layer, lambda m, x: m(x)[0]), SEQUENCES)


@pytest.mark.parametrize("kernel", ["flash_attention", "efficient_attention", "cudnn_attention"])
def test_gpu_attention_is_charged_as_the_cpu_is(kernel):
    query, key, value = (torch.randn(2, 3, length, 4, requires_grad=True) for length in (5, 9, 9))
    named, found = {"query": query, "key": key, "value": value}, []
    for name in (f"_scaled_dot_product_{kernel}", f"_scaled_dot_product_{kernel}_backward"):
        arguments = [named.get(each.name) for each in getattr(torch.ops.aten, name).default._schema.arguments]
        found.append(FORMULAS[f"aten::{name}"](arguments, None)[0])
    model = Calling(nn.Linear(1, 1), lambda _, *operands: F.scaled_dot_product_attention(*operands))
    assert tuple(found) == counted(model, query, key, value) == (4 * 6 * 5 * 9 * 4, 8 * 6 * 5 * 9 * 4)


def test_bops_follow_the_operands():
    model, data = nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    with counting() as tally:
        model(data)
        assert tally.totals()["forward_bops"] == 128 * 32
    with counting() as tally:
        with torch.autocast("cpu"):
            model(data)
        assert (tally.totals()["forward_bops"], tally.details()["precision"]) == (128 * 16, "bf16 autocast")
        model(data)
        assert tally.totals()["forward_bops"] == 128 * (16 + 32)
    with counting() as tally:
        quantised(data)
        assert (tally.totals()["forward_bops"], tally.details()["quantised"]) == (128 * 8, True)


def test_work_that_cannot_be_seen_is_labelled():
    model = Calling(nn.Linear(4, 4), lambda m, x: torch.cond(m(x).sum() > 0, lambda y: y @ y, lambda y: y + y, (x,)))
    with counting() as tally, torch.no_grad():
        model(torch.randn(4, 4))
    assert tally.details()["flops_label"] == "partial"
    assert "cond" in tally.details()["flops_reason"]

"""Hub kernels, through the real `kernels` package with local stand-ins for its repositories."""

import json

import kernels
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, Mxfp4Config
from transformers.integrations import hub_kernels
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import rotate_half

import steer_kernels as sk
from steer_kernels import InputError
from steer_kernels.models.hub_kernels import bypass_hub_kernels, exclude_hub_kernels
from steer_kernels.models.loading import load_model
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer, save_tiny_model

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*No kernel mapping")

TOKEN_IDS = torch.tensor([[1, 2, 3, 4]])


class InferenceNorm(nn.Module):
    has_backward = False

    def forward(self, hidden_states):
        shape = self.weight.shape
        return nn.functional.rms_norm(hidden_states, shape, self.weight, self.variance_epsilon).detach()


class InferenceRotary(nn.Module):
    has_backward = False

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return [(x * cos[:, None] + rotate_half(x) * sin[:, None]).detach() for x in (q, k)]


class MockRepository:
    def __init__(self, layer):
        self.layer, self.download_count = layer, 0

    def load(self):
        self.download_count += 1
        return self.layer


@pytest.fixture
def downloads(monkeypatch):
    """The repositories that transformers requests by name. Each request fails, as it does offline."""
    names = []

    def download(name, **_):
        names.append(name)
        raise ConnectionError("no route to host")

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", download)
    return names


def update_config(directory, **entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def apply_kernels(model, mapping):
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


def compute_input_gradient(model):
    embeddings = model.get_input_embeddings()(TOKEN_IDS).detach().requires_grad_()
    model(inputs_embeds=embeddings).logits.square().sum().backward()
    return embeddings.grad


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_a_load_downloads_no_layer_kernel(tmp_path, trust_remote_code):
    repository = MockRepository(InferenceNorm)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": repository}}):
        load_model(save_tiny_model(tmp_path), device="cpu", trust_remote_code=trust_remote_code)
        assert repository.download_count == 0
        AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
        assert repository.download_count == 1


@pytest.mark.parametrize(
    "entry",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_kernel_named_in_the_configuration_is_not_downloaded(tmp_path, downloads, entry):
    update_config(save_tiny_model(tmp_path, "qwen3_moe"), **entry)
    logits = load_model(tmp_path, device="cpu")(TOKEN_IDS).logits
    torch.testing.assert_close(logits, make_tiny_model("qwen3_moe")(TOKEN_IDS).logits)
    assert downloads == []


def test_any_other_download_during_a_load_is_rejected(downloads):
    with (
        exclude_hub_kernels(make_tiny_model().config),
        pytest.raises(InputError, match="--trust-remote-code"),
    ):
        hub_kernels.get_kernel("kernels-community/rwkv", version=1)
    assert downloads == []


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_quantisation_that_runs_on_hub_kernels_is_dequantised(tmp_path, downloads, method):
    update_config(save_tiny_model(tmp_path), quantization_config={"quant_method": method})
    model = load_model(tmp_path, device="cpu")
    with bypass_hub_kernels(model):
        torch.testing.assert_close(compute_input_gradient(model), compute_input_gradient(make_tiny_model()))
    assert downloads == []


def test_a_quantisation_that_cannot_be_dequantised_needs_consent(tmp_path, downloads):
    update_config(save_tiny_model(tmp_path), quantization_config={"quant_method": "eetq"})
    with pytest.raises(InputError, match=r"eetq kernels.*--trust-remote-code"):
        load_model(tmp_path, device="cpu")
    assert downloads == []


@pytest.mark.parametrize("has_device_hooks", [False, True])
@pytest.mark.parametrize(("name", "layer"), [("RMSNorm", InferenceNorm), ("rotary_pos_emb", InferenceRotary)])
def test_gradients_bypass_kernels_without_a_backward_pass(name, layer, has_device_hooks, request):
    from accelerate.hooks import attach_align_device_hook

    model = make_tiny_model()
    expected = compute_input_gradient(model)
    apply_kernels(model, {name: {"cpu": MockRepository(layer)}})
    request.addfinalizer(lambda: apply_kernels(model, {}))  # in kernels 0.16, models share functions
    if has_device_hooks:
        attach_align_device_hook(model, execution_device="cpu")

    def is_gradient_correct():
        gradient = compute_input_gradient(model)
        return gradient is not None and torch.allclose(gradient, expected, atol=1e-5)

    assert not is_gradient_correct()
    with bypass_hub_kernels(model):
        assert is_gradient_correct()
    assert not is_gradient_correct()


def test_gradients_bypass_an_attention_kernel(monkeypatch):
    def attend(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0].detach(), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "owner/attention", attend)
    model = make_tiny_model()
    expected = compute_input_gradient(model)
    model.config._attn_implementation = "owner/attention"
    with bypass_hub_kernels(model):
        torch.testing.assert_close(compute_input_gradient(model), expected, atol=1e-3, rtol=1e-4)
    assert not torch.allclose(compute_input_gradient(model), expected, atol=1e-1)


def test_kernels_without_a_torch_implementation_are_rejected():
    quantised, replaced = make_tiny_model(), make_tiny_model()
    quantised.config.quantization_config = Mxfp4Config()
    replaced.model.norm = InferenceNorm()
    for model, message in [
        (quantised, "mxfp4.*dequantize=True"),
        (replaced, "model.norm.*use_kernels=False"),
    ]:
        with pytest.raises(InputError, match=message), bypass_hub_kernels(model):
            pass


@pytest.mark.filterwarnings("ignore::UserWarning")  # no strength steers a random model
def test_tune_finds_the_same_vector_with_inference_kernels():
    model, tokenizer = make_tiny_model(max_position_embeddings=512), make_tiny_tokenizer(chat=True)
    options = {"steps": 2, "strengths": [1], "max_new_tokens": 4}
    expected = sk.tune(model, tokenizer, PAIRS, **options).vector.offsets
    apply_kernels(model, {"RMSNorm": {"cpu": MockRepository(InferenceNorm)}})
    torch.testing.assert_close(sk.tune(model, tokenizer, PAIRS, **options).vector.offsets, expected)
    assert model.model.norm.forward.__func__ is InferenceNorm.forward

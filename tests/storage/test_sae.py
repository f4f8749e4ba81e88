"""Features of sparse autoencoders, in synthetic files with the layouts of published releases."""

import json

import numpy as np
import psutil
import pytest
import torch

from steer_kernels import InputError, load
from tests.support.files import write_arrays

DECODER = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).bfloat16().float()  # 6 features
BIAS = torch.zeros(4)
ROW_LAYOUT = {"W_enc": DECODER.T, "W_dec": DECODER, "b_dec": BIAS}
LINEAR_LAYOUT = {"encoder.weight": -DECODER, "decoder.weight": DECODER.T.bfloat16(), "decoder.bias": BIAS}
GEMMA_2_LAYOUT = {"w_enc": DECODER.T, "w_dec": DECODER, "b_dec": BIAS}
QWEN_LAYOUT = {"W_enc": -DECODER, "W_dec": DECODER.T, "b_dec": BIAS}
DICTIONARY_LAYOUT = {"bias": BIAS, "decoder.weight": DECODER.T, "k": torch.tensor(2)}
GOODFIRE_LAYOUT = {"encoder_linear.weight": -DECODER, "decoder_linear.weight": DECODER.T}
SAELENS = "out/sae_weights.safetensors"


@pytest.mark.parametrize(
    ("file", "layout", "config", "layer"),
    [
        (SAELENS, ROW_LAYOUT, {"metadata": {"hook_name": "blocks.6.hook_resid_post"}}, 6),
        (SAELENS, ROW_LAYOUT, {"hook_name": "blocks.6.hook_resid_pre"}, 5),
        (SAELENS, ROW_LAYOUT, {"hook_name": "blocks.6.attn.hook_z"}, None),
        (SAELENS, ROW_LAYOUT, {"hook_name": "blocks.0.hook_resid_pre"}, None),
        ("layers.1/sae_weights.safetensors", ROW_LAYOUT, {"hook_point": "model.layers.6"}, 6),
        ("layers.6/sae.safetensors", ROW_LAYOUT, {"d_in": 4, "k": 32}, 6),
        ("h.6/sae.safetensors", ROW_LAYOUT, {}, 6),
        ("layers.6.mlp/sae.safetensors", ROW_LAYOUT, {"transcode": True}, None),
        ("6/sae.safetensors", ROW_LAYOUT, {}, None),
        ("gemma-scope-2b-pt-res/snapshots/0a/layer_6/width_16k/average_l0_71/params.npz", ROW_LAYOUT, {}, 6),
        ("gemma-scope-2b-pt-att/layer_6/width_16k/average_l0_71/params.npz", ROW_LAYOUT, {}, None),
        ("resid_post/layer_6_width_16k_l0_small/params.safetensors", GEMMA_2_LAYOUT, {}, 6),
        ("mlp_out/layer_6_width_16k_l0_small/params.safetensors", GEMMA_2_LAYOUT, {}, None),
        ("Llama3_1-8B-Base-L6R-8x/checkpoints/final.safetensors", LINEAR_LAYOUT, {}, 6),
        ("Llama3_1-8B-Base-L6M-8x/checkpoints/final.safetensors", LINEAR_LAYOUT, {}, None),
        (
            "out/checkpoints/final.safetensors",
            LINEAR_LAYOUT,
            {"hook_point_in": "blocks.6.hook_resid_post"},
            6,
        ),
        ("qwen/layer6.sae.pt", QWEN_LAYOUT, {}, 6),
        ("trainer_0/ae.pt", DICTIONARY_LAYOUT, {"trainer": {"submodule_name": "resid_post_layer_6"}}, 6),
        ("trainer_0/ae.pt", DICTIONARY_LAYOUT, {"trainer": {"submodule_name": "mlp_out_layer_6"}}, None),
        ("goodfire/SAE-l6.pt", GOODFIRE_LAYOUT, {}, None),
        ("out/ae.pt", {"state_dict": QWEN_LAYOUT, "step": 7}, {}, None),
    ],
)
def test_feature_of_published_layout(tmp_path, file, layout, config, layer):
    path = tmp_path / file
    path.parent.mkdir(parents=True)
    write_arrays(path, layout)
    directory, config_name = path.parent, "config.json" if path.suffix == ".pt" else "cfg.json"
    if directory.name == "checkpoints":
        directory, config_name = directory.parent, "hyperparams.json"
    (directory / config_name).write_text(json.dumps(config))
    torch.testing.assert_close(load(path, feature=np.int64(5), layer=9).offsets, {9: DECODER[5]})
    for feature in (None, 6):
        with pytest.raises(InputError, match="features 0 to 5; give --feature"):
            load(path, feature=feature)
    if layer is None:
        with pytest.raises(InputError, match="--layer"):
            load(path, feature=1)
    else:
        source = path if path.name.endswith(".sae.pt") else directory
        torch.testing.assert_close(load(source, feature=1).offsets, {layer: DECODER[1]})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_npz_storage_order_does_not_change_the_feature(tmp_path, save, order, dtype):
    for decoder in (DECODER, DECODER.T):
        save(tmp_path / "params.npz", W_dec=decoder.numpy().astype(dtype, order), b_dec=BIAS.numpy())
        torch.testing.assert_close(load(tmp_path / "params.npz", feature=3, layer=0).offsets, {0: DECODER[3]})


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs I/O counters")
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_other_features_are_not_read(tmp_path, suffix):
    path = write_arrays(tmp_path / f"sae.{suffix}", {"W_dec": torch.ones(2**16, 64)})
    load(path, feature=0, layer=0)  # imports read files too
    before = psutil.Process().io_counters().read_chars
    load(path, feature=60_000, layer=0)
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 8

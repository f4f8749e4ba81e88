"""llama.cpp's own programs, from the PATH or from where `make runtimes` installs them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from tests.support.files import finish_gguf

_PATH = os.pathsep.join([str(Path(sys.prefix, "llama", "bin")), *os.get_exec_path()])
_DEBUG, _SERVER = (shutil.which(name, path=_PATH) for name in ("llama-debug", "llama-server"))
_FP32_OPTIONS = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--threads", "1"]

needs_llama_cpp = pytest.mark.skipif(not (_DEBUG and _SERVER), reason="needs llama.cpp")


def convert_to_gguf(model, path):
    """Write a Qwen, Llama, SmolLM3 or Mistral 3 model as GGUF, with one token per byte."""
    config = model.config.get_text_config()
    model_type = model.config.model_type.replace("ministral", "mistral")
    architecture = gguf.MODEL_ARCH[model_type.replace("_", "").upper()]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "<pad>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.BYTE] * 256)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in _split_fused_experts(model.state_dict()):
        if "vision_tower" in name or "multi_modal_projector" in name:
            continue
        if not config.model_type.startswith("qwen") and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent channels here, where transformers pairs a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = names.get_name(name.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(gguf_name, weight.contiguous().numpy())
    finish_gguf(writer)


def _split_fused_experts(weights):
    for name, weight in weights.items():
        if name.endswith("gate_up_proj"):
            halves = (name.replace("gate_up_proj", f"{half}_proj.weight") for half in ("gate", "up"))
            yield from zip(halves, weight.chunk(2, dim=1), strict=True)
        else:
            yield f"{name}.weight" if name.endswith("down_proj") else name, weight


def run_llama_cpp(directory, *options):
    """Return the prompt's token ids and the last token's logits from model.gguf, computed in fp32."""
    command = [
        _DEBUG,
        "--model",
        "model.gguf",
        "--prompt",
        "calm sea",
        "--save-logits",
        *_FP32_OPTIONS,
        *options,
    ]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    tokens = np.fromfile(directory / "data" / "llamacpp-model-tokens.bin", np.int32)
    logits = np.fromfile(directory / "data" / "llamacpp-model.bin", np.float32)
    return torch.tensor(tokens).long()[None], torch.tensor(logits)


@contextmanager
def run_llama_server(directory, *options):
    """Run llama-server with model.gguf on loopback, and yield `post(route, body)`."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]

    def post(route, body):
        connection = HTTPConnection("127.0.0.1", port, timeout=300)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = json.loads(response.read())
        assert response.status == 200, reply
        return reply

    log = directory / "server.log"
    command = [_SERVER, "--model", "model.gguf", "--host", "127.0.0.1", "--port", str(port), "--offline"]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, *_FP32_OPTIONS, *options], cwd=directory, stdout=output, stderr=output
        ) as server,
    ):
        try:
            # Poll the log, not the port: another process may have bound the port in the meantime.
            while "server is listening" not in log.read_text(errors="replace"):
                assert server.poll() is None, log.read_text(errors="replace")
                time.sleep(0.05)
            yield post
        finally:
            server.kill()

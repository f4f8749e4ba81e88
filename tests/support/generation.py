"""Requests with every kind of edit, their reference answers, and a CUDA graph's behaviour on a CPU."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import steer_kernels as sk
from steer_kernels.generation import graphs
from steer_kernels.generation.options import DecodingOptions
from steer_kernels.generation.requests import Request
from steer_kernels.generation.runner import Runner
from steer_kernels.generation.tokens import generate_tokens
from tests.support.models import FAMILIES, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import make_random_vector

TOKENIZER = make_tiny_tokenizer()
VECTOR, OTHER_VECTOR = make_random_vector(), make_random_vector([0, 2], seed=1)
EDITS = [sk.Ablate(OTHER_VECTOR), sk.Add(VECTOR), sk.Cap(VECTOR, 0.1)]
OTHER_EDITS = [sk.Add(OTHER_VECTOR, -1)]

_LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_VARIANTS = {
    "mistral-window": ("mistral", {"sliding_window": 4}),
    "gemma3-window": ("gemma3_text", {"sliding_window": 4}),
    "gemma2-softcap": ("gemma2", {"attn_logit_softcapping": 0.05, "attn_implementation": "eager"}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
    "qwen3_5": ("qwen3_5_text", _LINEAR_ATTENTION | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}),
}
MODEL_NAMES = (*FAMILIES, *_VARIANTS)
"""The families of all tests, and variants with windows, a logit cap, attention sinks and linear attention."""


def make_model(name="llama", **options):
    family, config = _VARIANTS.get(name, (name, {}))
    model = make_tiny_model(family, **config | options)
    if (
        family == "gemma3"
    ):  # as in its checkpoints; an ID beyond the vocabulary is masked with a host constant
        model.config.image_token_index = 259
    return model


def make_requests():
    """Ragged prompts with common prefixes: steered by two lists of edits, and unsteered."""
    return [
        Request(TOKENIZER(prompt).input_ids, edits, strength, seed)
        for seed, (prompt, edits, strength) in enumerate(
            [
                ("The sea", EDITS, 1),
                ("The sky is", EDITS, 1),
                ("A", EDITS, 0.5),
                ("The sea", (), 1),
                ("The sun", OTHER_EDITS, 2),
            ]
        )
    ]


def generate_ids(model, requests, max_new_tokens=6, **options):
    options = DecodingOptions(max_new_tokens=max_new_tokens, **options)
    return [completion.ids for completion in generate_tokens(model, TOKENIZER, requests, options)]


def generate_individually(model, requests, max_new_tokens=6, positions="all"):
    """Return each request's tokens from a `model.generate` run of its own."""
    stop_ids, answers = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist(), []
    for request in requests:
        steering = request.edits and sk.steer(model, request.edits, request.strength, positions=positions)
        with steering or nullcontext():
            ids = torch.tensor([request.ids], device=model.device)
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, pad_token_id=0
            )
        answers.append([token for token in output[0, ids.shape[1] :].tolist() if token not in stop_ids])
    return answers


@contextmanager
def record_passes():
    """Yield a list that gains the shape of the token IDs of each eager pass of the decode loop."""
    shapes, call_model = [], Runner._call_model

    def record_pass(runner, ids, *arguments):
        if runner._editor:  # the trial run has none
            shapes.append(tuple(ids.shape))
        return call_model(runner, ids, *arguments)

    with mock.patch.object(Runner, "_call_model", record_pass):
        yield shapes


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same tensors and scalars, and runs no model code."""

    def __init__(self, device=None):
        super().__init__()
        self.operations, self.replay_count, self._overwritten = [], 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def capture(self, step):
        outputs = step()
        with self:
            self.outputs = step()
        for tensor, values in reversed(self._overwritten):  # a capture executes nothing
            tensor.copy_(values)
        return outputs

    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
        return self.outputs


@contextmanager
def simulate_graphs(graph_type=RecordedGraph):
    """Inside, the decode loop treats the CPU as a device with graphs. Yield the list of graphs created."""
    created = []

    def create_graph(device):
        created.append(graph_type(device))
        return created[-1]

    with mock.patch.object(graphs, "select_graph_type", lambda model: create_graph):
        yield created

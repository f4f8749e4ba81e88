"""Models and tokenizers from the Hub or a directory: safetensors only, and no downloaded code unasked."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open

from steer_kernels.errors import InputError
from steer_kernels.models.hub_kernels import exclude_hub_kernels
from steer_kernels.models.structure import ALORA_REASON, get_vocabulary_size, validate_causal_model
from steer_kernels.models.types import Model, Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

type ModelName = str | PathLike[str]

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PICKLE_REASON = (
    "it has no safetensors weights, and pickled ones (.bin) are not opened, since they can run code; "
    "if you trust them, convert them with transformers' from_pretrained and save_pretrained"
)
_GGUF_REASON = (
    "a GGUF model runs only in llama.cpp; give the Hugging Face checkpoint that it was converted from, "
    "and save the vector as .gguf to use it there"
)
_OFFLINE_REASON = "there is no such directory or cached model, and the Hugging Face Hub cannot be reached"
_NOT_FOUND_REASON = "there is no such directory, and the Hub does not have it or one of its files (HTTP 404)"
_LOGIN_REMEDY = "log in with `hf auth login` or set HF_TOKEN"


class _Repository(NamedTuple):
    """A directory, or a revision of a repository on the Hub."""

    name: ModelName
    revision: str | None
    is_offline: bool = False

    @classmethod
    def from_name(cls, name: ModelName, revision: str | None) -> "_Repository":
        """Test once whether the Hub is reachable. Offline, the client would retry each absent file."""
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        if Path(name).is_dir():
            return cls(name, revision)
        url = hf_hub_url(str(name), "config.json", revision=revision)
        try:
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the transport's exception classes depend on the client's version
            return cls(name, revision, is_offline=not isinstance(error, errors.HfHubHTTPError))
        return cls(name, revision)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.is_offline}

    def find_file(self, file_name: str) -> Path | None:
        """Return the file's local path, or None if it does not exist or is neither cached nor reachable."""
        from huggingface_hub import errors, hf_hub_download

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file_name)).is_file() else None
        try:  # transformers' `cached_file` would report a rejected token as a missing file
            return Path(hf_hub_download(str(self.name), file_name, **self.keywords))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if _describe_hub_error(error) not in (None, _NOT_FOUND_REASON):
                raise
            return None

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the file's contents, or an empty dict if there is no such file."""
        path = self.find_file(file_name)
        return dict(json.loads(path.read_bytes())) if path else {}

    def find_base_model(self) -> "_Repository | None":
        """Return the base model if this is an adapter that does not bring its own base weights."""
        adapter = self.read_json(_ADAPTER_CONFIG)
        if not adapter or (any(Path(self.name).glob("model*.safetensors")) and self.find_file("config.json")):
            return None
        base_name = adapter.get("base_model_name_or_path")
        if isinstance(base_name, str) and base_name:
            with _wrap_load_errors(f"base model, which {self.name}/{_ADAPTER_CONFIG} names as", base_name):
                base = _Repository.from_name(base_name, adapter.get("revision"))
                if base.find_file("config.json") and not base.find_file(_ADAPTER_CONFIG):
                    return base
                if base.is_offline:
                    raise ValueError(_OFFLINE_REASON)
        raise ValueError(
            f"it is an adapter; name a whole model as base_model_name_or_path in {_ADAPTER_CONFIG}"
        )


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, which must be present. The default is the accelerator, or else the CPU."""
    default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = default if name is None or name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise InputError(f'unknown device "{name}"; expected cpu, cuda, cuda:N, mps or auto') from error
    is_present = device.type == default.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not is_present:
        raise InputError(f'the device "{name}" is not available on this machine; the default is "{default}"')
    return device


def load_config(
    name: ModelName, *, revision: str | None = None, trust_remote_code: bool = False
) -> "PreTrainedConfig":
    """Load the configuration of a causal language model, or of an adapter's base model."""
    from transformers import AutoConfig

    with _wrap_load_errors("model", name):
        source = _Repository.from_name(name, revision)
        base = source.find_base_model() or source
        config = AutoConfig.from_pretrained(base.name, trust_remote_code=trust_remote_code, **base.keywords)
    validate_causal_model(config)
    return config


def load_tokenizer(
    name: ModelName, *, revision: str | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    """Load a model's tokenizer. An adapter that has none uses its base model's."""
    from transformers import AutoTokenizer

    with _wrap_load_errors("tokenizer of", name):
        source = _Repository.from_name(name, revision)
        if not source.find_file("tokenizer_config.json"):
            source = source.find_base_model() or source
        tokenizer = AutoTokenizer.from_pretrained(
            source.name, trust_remote_code=trust_remote_code, **source.keywords
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers builds from no files
            raise ValueError("it has no vocabulary file")
        if not tokenizer.chat_template:  # a multimodal checkpoint may store it for its processor only
            tokenizer.chat_template = source.read_json("chat_template.json").get("chat_template")
    return tokenizer


def load_model(
    name: ModelName,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    tensor_parallel: bool = False,
) -> Model:
    """Load a causal language model in evaluation mode. It can be multimodal, or a PEFT adapter.

    `device` defaults to the accelerator; "auto" distributes the model over all devices. `dtype` defaults to
    fp32 on a CPU and to the checkpoint's own elsewhere. `trust_remote_code` permits the model's own code, and
    the Hub kernels that its configuration requires. `tensor_parallel` shards it over the launcher's ranks.
    """
    target_device = select_device(device)
    dtype = dtype or ("float32" if target_device.type == "cpu" else "auto")
    if dtype not in ("auto", *_DTYPE_ALIASES, *_DTYPE_ALIASES.values()):
        raise InputError(f'unknown dtype "{dtype}"; expected float32, bfloat16, float16 or auto')
    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    with _wrap_load_errors("model", name):
        source = _Repository.from_name(name, revision)
        base = source.find_base_model() or source
        adapter_keys = _read_adapter_keys(source)
        placement: dict[str, Any] = {"device_map": "auto" if device == "auto" else target_device}
        if tensor_parallel and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            placement = {"distributed_config": _build_distributed_config(source, config, device)}
        _validate_weight_files(base, config)
        kernel_policy = (
            nullcontext({"use_kernels": False}) if trust_remote_code else exclude_hub_kernels(config)
        )
        with kernel_policy as keywords:
            model, report = _select_auto_class(config, adapter_keys).from_pretrained(
                base.name,
                config=config,
                dtype=_DTYPE_ALIASES.get(dtype, dtype),
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                adapter_kwargs=base.keywords,
                **base.keywords,
                **placement,
                **keywords,
            )
        if missing := report["missing_keys"]:  # transformers would continue with random weights
            raise ValueError(f"it lacks {len(missing)} of its weights, such as {min(missing)}")
        if not Path(base.name).is_dir() and (cached := base.find_file("config.json")):
            model.hub_revision = cached.parent.name  # transformers discards the commit, and vectors record it
        return (model if base == source else _attach_adapter(model, source, trust_remote_code)).eval()


def _build_distributed_config(source: _Repository, config: Any, device: str | torch.device | None) -> Any:
    """Return the configuration of tensor parallelism, in which transformers selects each rank's device."""
    from transformers.distributed import DistributedConfig

    if device is not None and str(device) != (device_type := select_device().type):
        raise InputError(
            f'--tensor-parallel gives each rank its own {device_type} device; omit --device "{device}", '
            "and select GPUs with CUDA_VISIBLE_DEVICES"
        )
    if not config.get_text_config().base_model_tp_plan:
        raise InputError(
            f'transformers has no tensor-parallel plan for the model type "{config.model_type}"; '
            "use --device auto in one process instead of --tensor-parallel"
        )
    adapter = source.read_json(_ADAPTER_CONFIG)
    if adapter.get("peft_type", "LORA") != "LORA" or adapter.get("use_dora"):
        raise InputError(
            f'PEFT shards only plain LoRA adapters, and "{source.name}" is another kind; '
            "merge it into its base model, or use --device auto in one process instead of --tensor-parallel"
        )
    return DistributedConfig(tp_plan="auto")


def _attach_adapter(model: Model, adapter: _Repository, trust_remote_code: bool) -> Any:
    """Load the adapter as `AutoPeftModelForCausalLM` does. transformers' `load_adapter` cannot read DoRA."""
    from peft import PeftModel

    if adapter.find_file("tokenizer_config.json"):
        tokenizer = load_tokenizer(
            adapter.name, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
        if len(tokenizer) > get_vocabulary_size(model):  # the adapter stores the rows of its added tokens
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # PEFT gets the directory in the cache, since it would contact the Hub even when that is unreachable.
    directory = cast(Path, adapter.find_file(_ADAPTER_WEIGHTS)).parent
    # `bake` stores each factor under the names of both the text-only and the multimodal class.
    keys = _read_adapter_keys(adapter)
    has_aliases = len({key.replace(".language_model.", ".") for key in keys}) < len(keys)
    strictness: Any = "ignore" if has_aliases else "error"
    return PeftModel.from_pretrained(model, directory, torch_device="cpu", strict_adapter_check=strictness)


def _read_adapter_keys(source: _Repository) -> list[str]:
    """Return the names of the adapter's tensors, or an empty list if `source` has no adapter."""
    if not (adapter := source.read_json(_ADAPTER_CONFIG)):
        return []
    if adapter.get("alora_invocation_tokens"):
        raise ValueError(ALORA_REASON)
    if not (path := source.find_file(_ADAPTER_WEIGHTS)):
        raise ValueError(_PICKLE_REASON)
    with safe_open(path, "pt") as weights:
        return list(weights.keys())


def _select_auto_class(config: Any, adapter_keys: list[str]) -> Any:
    """Prefer the text-only class, unless there is none or the adapter was trained on the multimodal one."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or any(".language_model." in key for key in adapter_keys)
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _validate_weight_files(source: _Repository, config: Any) -> None:
    """Reject a pickle that the configuration or the index names, which `use_safetensors` would permit."""
    file_names = [getattr(config, "transformers_weights", None) or "model.safetensors.index.json"]
    if file_names[0].endswith(".json"):
        file_names = list(source.read_json(file_names[0]).get("weight_map", {}).values())
    if not all(file_name.endswith(".safetensors") for file_name in file_names):
        raise ValueError(_PICKLE_REASON)
    # If only the weights are gated, this raises the Hub's error; transformers would report them as absent.
    source.find_file(min(file_names, default="model.safetensors"))


@contextmanager
def _wrap_load_errors(subject: str, name: ModelName) -> Iterator[None]:
    """Convert the loaders' exceptions, some of them pages long, to an InputError of one sentence."""
    path = Path(name)
    try:
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            raise ValueError(_GGUF_REASON)
        if path.is_file():
            raise ValueError("it is a file; give the directory that holds the model")
        if (isinstance(name, PathLike) or name.startswith((".", "/"))) and not path.is_dir():
            raise ValueError("there is no such directory")
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError) as error:
        reason = _describe_hub_error(error) or _describe_load_error(error, path)
        raise InputError(f'cannot load the {subject} "{name}": {reason}') from error


def _describe_hub_error(error: BaseException | None) -> str | None:
    """Return the cause and remedy if the Hub rejected a request anywhere in the chain of `error`."""
    from huggingface_hub import errors

    while error and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError) or isinstance(error, errors.EntryNotFoundError):
        return None
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated: accept its terms on its Hugging Face page, then {_LOGIN_REMEDY}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision; give one of its branches, tags or commits as --revision"
    if isinstance(error, errors.RepositoryNotFoundError):  # also the answer to an invalid token
        return (
            "there is no such directory, and no such repository that your token can read; "
            f"check the name, and if it is private, {_LOGIN_REMEDY}"
        )
    if status == 404:  # a mirror sends no error code, for an absent file or repository
        return _NOT_FOUND_REASON
    if status == 401:
        return f"the Hub rejected your token as invalid or expired (HTTP 401); {_LOGIN_REMEDY} to a new one"
    if status == 403 and not isinstance(error, errors.DisabledRepoError):
        return "your token lacks permission to read it (HTTP 403); give the token access in its Hub settings"
    return f"the Hub answered with HTTP {status}: {error.server_message or error.response.reason_phrase}"


def _describe_load_error(error: Exception, path: Path) -> str:
    """Return the cause of a failed load, with its remedy where there is one."""
    message, has_gguf = str(error).strip(), any(path.glob("*.gguf"))
    if "trust_remote_code" in message:
        return "it needs its own code, which runs only with --trust-remote-code"
    if "couldn't connect" in message:
        return _OFFLINE_REASON
    if "file named model.safetensors" in message:
        return _GGUF_REASON if has_gguf else _PICKLE_REASON
    if "config.json" in message and (has_gguf or "gguf" in path.name.lower()):
        return _GGUF_REASON
    if mismatch := re.search(r"(missing|unexpected) adapter keys: \[(.*?)\]", message):
        keys = mismatch[2].split(", ")
        problem = "it lacks" if mismatch[1] == "missing" else "its base model has no layer for"
        return f"{problem} {len(keys)} of its weights, such as {keys[0]}"
    first_line = message.partition("\n")[0]
    return first_line if isinstance(error, ImportError) else first_line.partition(". ")[0]

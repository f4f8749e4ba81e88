"""Write an edit into the weights, reload the result, and keep it only if it matches the hooked model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from steer_kernels.baking.checkpoint import MergedCheckpoint
from steer_kernels.baking.gguf_adapter import GgufAdapter
from steer_kernels.baking.options import BakeOptions, resolve_output
from steer_kernels.baking.parallel import enter_on_first_rank, run_on_first_rank
from steer_kernels.baking.peft_adapter import PeftAdapter
from steer_kernels.baking.plans import BakePlan, plan_addition, plan_removal
from steer_kernels.baking.result import Baked, describe_provenance, write_model_card
from steer_kernels.baking.text_split import build_text_split
from steer_kernels.baking.updates import fit_constants
from steer_kernels.errors import InputError, warn_user
from steer_kernels.evaluation.model_distance import (
    ModelVariant,
    ScoredRow,
    is_within_tolerance,
    measure_distances,
)
from steer_kernels.models import structure
from steer_kernels.models.head import is_offloaded
from steer_kernels.models.hooks import get_active_hooks, inference_context
from steer_kernels.models.identity import identify_model
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.options import accepts_options
from steer_kernels.steering.edits import Ablate, Add, Edit, count_strength_rows
from steer_kernels.steering.overflow import detect_overflow
from steer_kernels.steering.steer import Steering, resolve_edits
from steer_kernels.storage.atomic import atomic_write, validate_output
from steer_kernels.storage.reading import StrPath
from steer_kernels.values.sites import require_residual_site
from steer_kernels.values.vector import FINAL

_PERPLEXITY_WARNING_RATIO = 1.5


@accepts_options(BakeOptions)
def bake(model: Model, tokenizer: Tokenizer, vector: Steering, path: StrPath, **keywords: Any) -> Baked:
    """Write an added vector, or a removed direction, as weights that load without this library.

    The output is reloaded and compared with the hooked model on held-out text. `model` is not modified.
    Under tensor parallelism every rank must call this function, and rank 0 writes.

    Args:
        model: A causal language model, without adapters or offloaded weights.
        tokenizer: The model's tokenizer.
        vector: One or more vectors, any number of `Add` edits, or one `Ablate`.
        path: A new or empty directory, for a PEFT adapter or a merged checkpoint; or a new .gguf file, for
            a llama.cpp adapter.

    Returns:
        The path and format of the output, and its measured distance from the hooked model.

    Raises:
        InputError: If the format cannot represent the edit for this model, `path` cannot be written, or the
            result is outside `tolerance`. Nothing is written then.

    Example:
        ```python
        print(sk.bake(model, tokenizer, vector, "adapter", strength=1.5))
        ```
    """
    options = BakeOptions(**keywords)
    output_format, output_kind = resolve_output(path, options.merge)
    model = _unwrap_model(model)
    edits = resolve_edits(model, vector, ablate=options.ablate)
    _validate_edits(edits)
    if options.merge and getattr(model, "is_quantized", False):
        raise InputError("merge=True cannot edit a quantised model; load it in bf16, or bake an adapter")
    encoding = next((v.encoding for edit in edits for v in edit.vectors if v.encoding), None)
    texts = build_text_split(model, tokenizer, encoding, options.texts or [])
    device = structure.get_input_device(model)
    with inference_context(model), torch.autocast(device.type, enabled=False), torch.device("cpu"):
        if isinstance(edits[0], Ablate):
            plan = plan_removal(model, edits[0], options.strength, output_format)
        else:
            plan = plan_addition(model, edits, options.strength, output_format)
        writer = _create_writer(model, tokenizer, plan)
        run_on_first_rank(model, lambda: validate_output(path, output_kind, size=writer.size))
        plan = replace(plan, notes=(*plan.notes, *writer.notes))
        with plan.attach_hooks(), detect_overflow(model):
            fitted = fit_constants(model, plan.updates_to_fit, texts.training_rows)
        updates = [fitted.get(update, update) for update in plan.updates]
        provenance = describe_provenance(identify_model(model), edits, options.strength, plan)
        with enter_on_first_rank(model, atomic_write(path, output_kind)) as staged_path:
            writer.write_files(staged_path, updates, provenance)
            loaded = writer.load_files(staged_path, updates)
            with detect_overflow(model):
                result = _verify_output(model, loaded, plan, texts.held_out, options.tolerance, Path(path))
            if output_format != "gguf":
                run_on_first_rank(model, lambda: write_model_card(staged_path, result, provenance))
    if result.edit == "remove" and result.perplexity > _PERPLEXITY_WARNING_RATIO * result.plain_perplexity:
        warn_user(
            f"without this direction the perplexity rises from {result.plain_perplexity:.1f} to "
            f"{result.perplexity:.1f}; use a direction from a middle layer, or a lower strength"
        )
    return result


def _unwrap_model(model: Model) -> Model:
    """Return the model without `torch.compile`'s wrapper. Raise unless its weights alone define it."""
    model = getattr(model, "_orig_mod", model)
    structure.get_output_head(model)
    if getattr(model, "peft_config", None):
        raise InputError("model has a PEFT adapter; merge it first, with merge_and_unload()")
    if is_offloaded(model):
        raise InputError("model has offloaded weights; load it without offloading, on the CPU if necessary")
    if get_active_hooks(model):
        raise InputError("bake cannot run inside `steer`; pass all the vectors to bake instead")
    return model


def _validate_edits(edits: list[Edit]) -> None:
    types = [type(edit) for edit in edits]
    if set(types) != {Add} and types != [Ablate]:
        names = ", ".join(edit_type.__name__ for edit_type in types)
        raise InputError(f"vector must be any number of Add edits, or one Ablate, got {names}; use `steer`")
    for vector in (vector for edit in edits for vector in edit.vectors):
        require_residual_site(vector.site, "bake")
    if any(isinstance(edit, Add) and edit.preserve_norm for edit in edits):
        raise InputError("Add(preserve_norm=True) is not linear, so no weights can apply it; use `steer`")
    if (row_count := count_strength_rows(edits)) > 1:
        raise InputError(f"each edit must have one strength, got {row_count}; bake one adapter per strength")
    if any(FINAL in edit.hook_points for edit in edits):
        raise InputError("vector acts after the final norm, where no block's matrix can add it; use `steer`")


def _create_writer(
    model: Model, tokenizer: Tokenizer, plan: BakePlan
) -> MergedCheckpoint | GgufAdapter | PeftAdapter:
    """Return the writer for the plan's format. Its constructor raises if it cannot store the updates."""
    if plan.output_format == "checkpoint":
        return MergedCheckpoint(model, tokenizer, plan.updates)
    return (GgufAdapter if plan.output_format == "gguf" else PeftAdapter)(model, plan.updates)


def _verify_output(
    model: Model, loaded: ModelVariant, plan: BakePlan, rows: list[ScoredRow], tolerance: float, path: Path
) -> Baked:
    """Measure the reloaded output against the plan's hooks and `steer`. Raise if it exceeds `tolerance`."""
    hooked, variants = ModelVariant(model, plan.attach_hooks), [ModelVariant(model), loaded]
    baseline, baked = steer_baseline, steer_baked = measure_distances(hooked, variants, rows)
    if not is_within_tolerance(baked.kl, baseline.kl, tolerance, hooked, rows):
        raise InputError(
            f"nothing was written: the baked model is at a KL of {baked.kl:.2g} from the hooked model, above "
            f"tolerance={tolerance:g} times the unedited model's {baseline.kl:.2g}; {_suggest_remedy(plan)}"
        )
    if plan.edit == "remove":
        steer_baseline, steer_baked = measure_distances(ModelVariant(model, plan.steer_model), variants, rows)
    return Baked(
        path=path,
        format=plan.output_format,
        edit=plan.edit,
        exact=not plan.updates_to_fit,
        kl=baked.kl,
        plain_kl=baseline.kl,
        share_left=baked.kl / baseline.kl if baseline.kl else 0.0,
        steer_kl=steer_baked.kl,
        steer_share_left=steer_baked.kl / steer_baseline.kl if steer_baseline.kl else 0.0,
        perplexity=baked.perplexity,
        plain_perplexity=baseline.perplexity,
        tokens=baked.token_count,
        matrices=tuple(update.matrix.name for update in plan.updates),
        notes=plan.notes,
    )


def _suggest_remedy(plan: BakePlan) -> str:
    if not plan.updates_to_fit:
        return "if 16-bit rounding absorbs the edit, use a higher strength, or an adapter on a model in fp32"
    if any(update.is_relative for update in plan.updates_to_fit):
        return "a norm follows this model's matrices, so use a lower strength, or export a control vector"
    if plan.output_format == "checkpoint":
        return "use a vector of more layers, more texts, or an adapter, which 16-bit weights do not round"
    if any(update.matrix.is_fused for update in plan.updates_to_fit):
        return "each expert is fitted on its own tokens only, so pass more texts, or export a control vector"
    return "use a vector of more layers, more texts, or merge=True, which is exact if the model has biases"

"""`steer-kernels extract`."""

from pathlib import Path
from typing import Annotated, Any

import steer_kernels as sk
from steer_kernels.capturing.options import SiteCaptureOptions
from steer_kernels.cli import options, output
from steer_kernels.cli.flags import flag
from steer_kernels.cli.inputs import print_text_preview
from steer_kernels.errors import InputError
from steer_kernels.storage.atomic import validate_output
from steer_kernels.storage.outputs import ACTIVATIONS


def extract(
    *,
    model: options.ModelOptions,
    pairs: options.DataOptions,
    prompts: options.PromptOptions,
    path: Annotated[Path | None, flag("--output", "A .safetensors file.", metavar="FILE")] = None,
    layers: options.LayersFlag = "all",
    capture: SiteCaptureOptions,
    all_tokens: Annotated[
        bool, flag("--all-tokens", "Keep the state of every token of the prompts.")
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Save the activations of pairs, labelled texts or prompts, for use without the model."""
    has_prompts = bool(prompts.to_keywords())
    if has_prompts == any(pairs.paths):
        raise InputError("give either --pairs (or --positive and --negative), or --prompt or --prompts")
    if has_prompts and pairs.to_keywords().keys() - {"prompt", "sheet"}:
        raise InputError("--trait and the columns of pairs do not apply to single prompts")
    if all_tokens and (not has_prompts or capture.token is not None):
        raise InputError("--all-tokens needs --prompt or --prompts, and takes no --token")
    texts: Any = prompts.load(pairs.prompt, pairs.sheet) if has_prompts else pairs.load()
    if dry_run:
        if all_tokens:
            raise InputError(
                "--dry-run marks the token that is read, and --all-tokens reads them all; omit one"
            )
        return print_text_preview(model, texts, layers, capture.resolve_encoding(), as_json)
    if path is None:
        raise InputError("say where to save the activations with --output, such as --output acts.safetensors")
    validate_output(path, ACTIVATIONS, inputs=(*pairs.paths, prompts.path))
    capture_texts = sk.capture_tokens if all_tokens else sk.capture_prompts if has_prompts else sk.capture
    activations = capture_texts(*model.load(layers), texts, layers, **capture.to_keywords())
    output.save_result(activations, path)
    summary = output.summarize_activations(activations)
    return output.print_json(summary | {"output": path}) if as_json else output.print_facts(summary)

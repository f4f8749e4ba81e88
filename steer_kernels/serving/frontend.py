"""The plug-in's part in vLLM's front end. It validates requests, since an error in a worker is fatal."""

import hashlib
from functools import cache, wraps
from typing import Any

from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.exceptions import VLLMValidationError
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine.input_processor import InputProcessor

from steer_kernels.errors import InputError
from steer_kernels.serving.editor import PlannedSteering
from steer_kernels.serving.options import PLUGIN_NAME, SALT_PREFIX, get_steered_range, is_enabled
from steer_kernels.serving.planning import EditPlanner
from steer_kernels.serving.schema import parse_steering


@cache
def patch_frontend() -> None:
    """Wrap three methods, once. The wrappers do nothing in an engine that does not ask for the plug-in."""
    initialize, process, check = (
        InputProcessor.__init__,
        InputProcessor.process_inputs,
        BaseServing._check_model,
    )

    @wraps(initialize)
    def initialize_processor(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if is_enabled(self.vllm_config):
            self.edit_planner = EditPlanner.from_config(self.vllm_config)

    @wraps(process)
    def process_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = process(self, *args, **kwargs)
        if planner := getattr(self, "edit_planner", None):
            try:
                _plan_engine_request(planner, request)
            except InputError as error:
                raise VLLMValidationError(str(error), parameter="steering") from None
        return request

    @wraps(check)
    async def check_http_request(self: Any, request: Any) -> Any:
        """Every handler calls this first. A streamed response has status 200 before `process_inputs`."""
        if planner := getattr(getattr(self, "input_processor", None), "edit_planner", None):
            try:
                _validate_http_request(planner, request)
            except InputError as error:
                return self.create_error_response(str(error), param="steering")
        return await check(self, request)

    InputProcessor.__init__, InputProcessor.process_inputs = initialize_processor, process_inputs
    BaseServing._check_model = check_http_request


def _validate_http_request(planner: EditPlanner, request: Any) -> None:
    """Validate the body's steering. Move it to `vllm_xargs`, which vLLM passes on as `extra_args`."""
    arguments = getattr(request, "vllm_xargs", None) or {}
    documents = [x for x in (getattr(request, "steering", None), arguments.get("steering")) if x is not None]
    if not documents:
        return
    if documents[0] != documents[-1]:
        raise InputError("steering is given both in the body and in vllm_xargs; give it once")
    if "vllm_xargs" not in type(request).model_fields:
        raise InputError("this endpoint cannot be steered; use completions, chat completions or responses")
    if getattr(request, "use_beam_search", False):
        raise InputError("steering cannot be combined with use_beam_search, which drops vllm_xargs")
    steering = parse_steering(documents[0])
    planner.plan_terms(steering.edits)
    request.vllm_xargs = arguments | {"steering": documents[0]}


def _plan_engine_request(planner: EditPlanner, request: Any) -> None:
    """Replace the steering of an `EngineCoreRequest` by its terms, and add them to its `cache_salt`."""
    arguments = dict(request.sampling_params.extra_args or {})  # the caller may still hold the original
    if PLUGIN_NAME in arguments or (request.cache_salt or "").startswith(SALT_PREFIX):
        raise InputError(
            f'the extra argument "{PLUGIN_NAME}" and the cache_salt "{SALT_PREFIX}" are reserved'
        )
    if (document := arguments.pop("steering", None)) is None:
        return
    if request.resumable:  # the first chunk's salt would cover the steering of every later chunk
        raise InputError("steering cannot be combined with streaming input")
    steering = parse_steering(document)
    if (terms := planner.plan_terms(steering.edits)) is not None:
        prompt_length = length_from_prompt_token_ids_or_embeds(
            request.prompt_token_ids, request.prompt_embeds
        )
        planned = PlannedSteering(terms.tobytes(), *get_steered_range(steering.positions, prompt_length))
        arguments[PLUGIN_NAME] = tuple(planned)
        digest = hashlib.sha256(planned.terms + ascii(request.cache_salt).encode()).hexdigest()
        request.cache_salt = f"{SALT_PREFIX}{steering.positions}@{digest}"
    request.sampling_params.extra_args = arguments

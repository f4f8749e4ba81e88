"""`steer-kernels tune`."""

from dataclasses import replace

import steer_kernels as sk
from steer_kernels.cli import output
from steer_kernels.cli.assess import print_answers
from steer_kernels.cli.options import ModelOptions, PairOptions
from steer_kernels.elicitation.options import ElicitOptions, InstructionOptions
from steer_kernels.errors import InputError
from steer_kernels.evaluation.plot import plot_candidates
from steer_kernels.storage.outputs import validate_vector_output
from steer_kernels.text.options import ChatOptions
from steer_kernels.tuning.options import TuneOptions


def tune(
    *,
    model: ModelOptions,
    pairs: PairOptions,
    instruction: InstructionOptions,
    options: TuneOptions,
    destination: output.ResultOutput,
) -> None:
    """Train the vector that steers best, from pairs or from an instruction."""
    if bool(instruction.to_keywords()) == (pairs != PairOptions(trait=pairs.trait)):
        raise InputError('give either a file with --pairs, or an --instruction such as "Be gloomy."')
    if instruction.to_keywords() and options.objective != "auto":
        raise InputError("--objective describes the pairs in a file, so it has no effect with --instruction")
    shared = {"prompts": options.prompts, **options.to_keywords(ChatOptions)}
    source = ElicitOptions(**vars(instruction), **shared) if instruction.to_keywords() else pairs.load()
    if destination.path is None:
        raise InputError("--output is required, such as --output vector.safetensors")
    destination.validate_paths(pairs.path)
    config = model.load_config().get_text_config()
    validate_vector_output(
        destination.path,
        layers=options.resolve_layers(config.num_hidden_layers),
        model_type=config.model_type,
        width=getattr(config, "hidden_size", 0),
        require_all_layers=True,
    )
    network, tokenizer = model.load()
    if isinstance(source, ElicitOptions):
        source = sk.elicit(network, tokenizer, **source.to_keywords())
        source = replace(source, trait=pairs.trait or source.trait)
    result = sk.tune(network, tokenizer, source, **options.to_keywords())

    def print_tables() -> None:
        output.print_table(result.candidates, "Fractions of the answers at each strength")
        print_answers(result.answers[:2])
        output.print_line(
            f"\nSelected: strength {result.best.strength:g}, which is now the vector's strength 1."
        )
        if not result.steers:
            output.print_line(
                "That strength does not steer the model. Try more pairs, or pairs that differ more."
            )

    destination.write_result(
        result.vector,
        print_tables,
        lambda: plot_candidates(result.candidates, result.vector.trait),
        {name: getattr(result, name) for name in ("candidates", "best", "steers", "answers")},
    )

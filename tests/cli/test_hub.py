"""Commands upload to, and read vectors from, a mock of the Hub on loopback."""

import pytest

import steer_kernels as sk
from tests.support.hub import start_mock_hub
from tests.support.models import PAIRS

JUDGING = "--pairs calm.json --strength 0.5 --max-new-tokens 1 --prompts prompts.txt"


@pytest.fixture
def hub(working_directory, model_and_tokenizer):
    sk.train(*model_and_tokenizer, PAIRS, layers=2).save("calm.safetensors")
    with start_mock_hub(working_directory / "cache") as hub:
        yield hub


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_export_uploads(run_command, hub, model_directory, flags):
    result = run_command("export calm.safetensors --output hf://me/calm --json", *flags)
    assert hub.repositories["me/calm"].private == (not flags)
    assert sk.load(result.json["output"]).layers == (2,)
    assert model_directory.name not in repr(hub.requests)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the model is random
def test_every_command_reads_a_hub_path(run_command, hub, working_directory, subtests):
    sk.load("calm.safetensors").push_to_hub("me/calm@v1.2")
    (working_directory / "prompts.txt").write_text("Who?\nWhere to?\n")
    for command in [
        "inspect {}",
        "export {} --output out.gguf",
        "compare {} calm.safetensors --model tiny",
        "detect --model tiny --prompt Hi --vector {}",
        "evaluate --model tiny --pairs calm.json --vector {}",
        "set-threshold --model tiny --pairs calm.json --output out.safetensors --vector {}",
        "generate --model tiny --prompt Hi --max-new-tokens 1 --vector {0} --when {0} --watch {0}",
        "bake --model tiny --tolerance inf --output adapter --vector {}",
        f"assess --model tiny {JUDGING} --vector {{}}",
        f"calibrate --model tiny {JUDGING} --kl-budget 99 --vector {{}}",
    ]:
        with subtests.test(command.split()[0]):
            hub.requests.clear()
            run_command(command.format("hf://me/calm@v1.2"))
            assert ("HEAD", "/me/calm/resolve/v1.2/vector.safetensors", b"") in hub.requests
    rows = run_command("detect --model tiny --prompt Hi --json --vector hf://me/calm@v1.2").json["detections"]
    assert rows[0]["trait"] == "calm@v1.2"

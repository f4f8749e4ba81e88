"""`steer-kernels doctor`."""

import platform
from importlib import metadata

from steer_kernels import __version__
from steer_kernels.cli import output
from steer_kernels.cli.options import Json

_LIBRARIES = ("torch", "triton", "transformers", "accelerate", "safetensors", "gguf", "matplotlib")


def doctor(as_json: Json = False) -> None:
    """Print the versions, the device, and which backends are usable."""
    import torch

    from steer_kernels.backends.registry import list_backend_availability
    from steer_kernels.models.loading import select_device

    versions = {"steer-kernels": __version__, "python": platform.python_version()}
    versions |= {name: _get_version(name) for name in _LIBRARIES}
    device, backends = str(select_device()), list_backend_availability()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    instructions = torch.backends.cpu.get_cpu_capability()
    cpu = f"{platform.machine()} ({instructions}), {torch.get_num_threads()} threads"
    if as_json:
        usable = {name: {"usable": reason is None, "reason": reason} for name, reason in backends.items()}
        hardware = {"device": device, "cpu": cpu, "gpus": gpus}
        output.print_json({"versions": versions, **hardware, "backends": usable})
        return
    output.print_table([{"package": name, "version": version} for name, version in versions.items()])
    output.print_line(f"\nDefault device: {device}\nCPU: {cpu}\nCUDA devices: {', '.join(gpus) or 'none'}\n")
    output.print_table(
        [{"backend": name, "usable": f"no: {why}" if why else "yes"} for name, why in backends.items()]
    )


def _get_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"

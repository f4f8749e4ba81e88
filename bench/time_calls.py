"""Time whole calls of any checkout: PYTHONPATH=CHECKOUT python bench/time_calls.py MODEL CALL [CALL ...]

MODEL is a name in `capture_models`, such as smollm2 or llama-8b. Each CALL is calibrate, assess or tune,
with the defaults of that checkout. On a GPU the second call is timed, which excludes kernel compilation.
"""

import sys
import time
import warnings
from pathlib import Path

import torch

import steer_kernels as sk

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))  # so that both checkouts get the same model
    from bench.capture_models import load_benchmark_model

    warnings.filterwarnings("ignore", "nothing steers")  # on a GPU the weights are random
    model_name, *call_names = sys.argv[1:]
    (model, tokenizer), pairs = load_benchmark_model(model_name), sk.example_pairs("poetic")
    vector = sk.train(model, tokenizer, pairs[:16], layers="12..20")
    print(Path(sk.__file__).parent, model.device, f"{torch.get_num_threads()} threads")
    for name in call_names:
        arguments = [pairs[16:], vector] if name == "assess" else [pairs]  # both checkouts score these
        for _ in range(2 if model.device.type == "cuda" else 1):
            start, cpu_start = time.perf_counter(), time.process_time()
            getattr(sk, name)(model, tokenizer, *arguments)  # its result is on the host, so the GPU is idle
        print(f"{name}: {time.perf_counter() - start:.2f} s, {time.process_time() - cpu_start:.2f} CPU s")

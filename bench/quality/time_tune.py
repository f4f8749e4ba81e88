"""Tune with whichever steer_kernels is on PYTHONPATH: python time_tune.py MODEL PAIRS OUTPUT

It saves the vector and prints the CPU seconds of `tune`. The benchmark runs it on an earlier release.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steer_kernels as sk

if __name__ == "__main__":
    name, pairs_path, output_path = sys.argv[1:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer, tune = AutoTokenizer.from_pretrained(name), sk.tune
    start = time.process_time()
    vector = tune(model, tokenizer, pairs_path).vector
    print(time.process_time() - start)
    vector.save(output_path)

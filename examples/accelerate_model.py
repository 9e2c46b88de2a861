"""A language model continues a text, as it is and after the one line `tt.accelerate(model)`.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). Needs transformers.
"""

import argparse
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemul.torch as tt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--prompt", default="To multiply two matrices quickly, one should")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids

    def timed(name: str) -> None:
        model.generate(prompt, max_new_tokens=2, do_sample=False)  # to warm up
        start = time.perf_counter()
        tokens = model.generate(prompt, max_new_tokens=options.tokens, do_sample=False)
        print(f"{name}, {time.perf_counter() - start:.2f} s: {tokenizer.decode(tokens[0])!r}")

    timed("PyTorch")
    tt.accelerate(model)
    timed("accelerated")
    print(tt.report(model))


if __name__ == "__main__":
    main()

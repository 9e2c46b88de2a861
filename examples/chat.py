"""Chat with a small language model, and see how many tokens it writes in a second.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). Needs transformers. Type a question at the
prompt, or give questions as arguments. Ctrl-D ends the chat.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tilemul.torch as tt


class TimedStreamer(TextStreamer):
    """Notes when each token of the answer comes. The first call brings the prompt."""

    def __init__(self, tokenizer: AutoTokenizer) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def speed(self) -> str:
        asked, first, *later = self.times
        rate = f", then {len(later) / (later[-1] - first):.0f} tokens a second" if later else ""
        return f"[first token after {first - asked:.2f} s{rate}]"


def typed_questions() -> Iterator[str]:
    try:
        while True:
            yield input("> ")
    except (EOFError, KeyboardInterrupt):
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["int8", "float32"], default="int8")
    parser.add_argument("--eager", action="store_true", help="without tilemul, to compare")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    if not options.eager:
        tt.accelerate(model, weights="int8" if options.weights == "int8" else None)

    messages = []
    for question in options.questions or typed_questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        prompt.pop("token_type_ids", None)  # which some tokenizers give, and `generate` refuses
        streamer = TimedStreamer(tokenizer)
        tokens = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(streamer.speed())


if __name__ == "__main__":
    main()

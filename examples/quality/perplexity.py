"""The perplexity of a language model after each way of pruning and quantizing its blocks."""

import argparse
import copy
import math
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import secateur
from secateur.language import losses_of, read_text, windows_of

INT8 = {"bits": 8}
INT4 = {"bits": 4, "per": "group:64"}
RULES: dict[str, dict[str, Any]] = {
    "int8, by channel": {"quantize": INT8},
    "int4, groups of 64": {"quantize": INT4},
    "int4, groups of 64, corrected": {"quantize": INT4, "correct": True},
    "int4, groups of 32 with zero points": {
        "quantize": {"bits": 4, "per": "group:32", "symmetric": False}
    },
    "50% by level, in each tensor": {"sparsity": 0.5},
    "50% by level, in each row": {"per_row": 0.5},
    "50% by Wanda": {"by": "wanda", "per_row": 0.5},
    "50% by Wanda, and int8": {"by": "wanda", "per_row": 0.5, "quantize": INT8},
    "50%, corrected": {"sparsity": 0.5, "correct": True},
    "2:4 by level": {"pattern": "2:4"},
    "2:4 by Wanda": {"by": "wanda", "pattern": "2:4"},
    "2:4, corrected": {"pattern": "2:4", "correct": True},
}


def prose_of(path: Path) -> str:
    """The paragraphs, without the line breaks and indentation of a terminal."""
    parts = read_text(path).split("\n\n")
    return "\n".join(" ".join(part.split()) for part in parts if part.strip())


def compressed(dense: nn.Module, rule: dict[str, Any], calibration: Tensor) -> nn.Module:
    model = copy.deepcopy(dense)
    rules = [{"kinds": "linear", **rule}, {"names": "lm_head.weight", "exclude": True}]
    if rule.get("correct"):
        batches = torch.split(calibration, 2)
        secateur.compress(model, {"rules": rules}, batches, progress=False).remove()
        return model
    pruner = secateur.Pruner(model, {"rules": rules})
    if rule.get("by") == "wanda":
        with pruner.calibrating():
            for window in calibration:
                model(window[None], use_cache=False, logits_to_keep=1)
    pruner.next_round()
    pruner.round_weights()
    pruner.remove()
    return model


def with_error(losses: Tensor, digits: int) -> str:
    """e to the mean, with the relative standard error that the spread of the windows gives."""
    error = losses.std().item() / math.sqrt(len(losses))
    return f"{losses.mean().exp().item():.{digits}f} ± {error:.1%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8, plain or in gzip")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--calibration", type=int, default=32, help="windows of the first half")
    parser.add_argument("--wanda", type=int, default=8, help="the same, for Wanda's norms")
    parser.add_argument("--evaluation", type=int, default=16, help="windows of the second half")
    parser.add_argument("--only", nargs="+", choices=RULES, metavar="METHOD", help="rows to run")
    options = parser.parse_args()
    if min(options.length, options.evaluation) < 2 or min(options.calibration, options.wanda) < 1:
        parser.error("--length and --evaluation must be at least 2, and the others at least 1")

    library: Any = transformers
    dense = library.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    tokenizer = library.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(prose_of(options.text), verbose=False).input_ids)
    first, second = tokens.tensor_split(2)
    calibration = windows_of(first, options.calibration, options.length)
    for_norms = windows_of(first, options.wanda, options.length)
    evaluation = windows_of(second, options.evaluation, options.length)

    print(f"{calibration.numel()} tokens to calibrate, {evaluation[:, 1:].numel()} to predict\n")
    print("| Method | Perplexity | Against dense | CPU seconds |\n|---|---|---|---|")
    baseline = losses_of(dense, evaluation)
    print(f"| dense | {with_error(baseline, 1)} | | |", flush=True)
    for name in options.only or RULES:
        rule, start = RULES[name], time.process_time()
        model = compressed(dense, rule, calibration if rule.get("correct") else for_norms)
        seconds, losses = time.process_time() - start, losses_of(model, evaluation)
        figures = f"{with_error(losses, 1)} | {with_error(losses - baseline, 3)} | {seconds:.0f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except secateur.Error as error:
        raise SystemExit(error) from None

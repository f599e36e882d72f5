"""The perplexity of a language model under Wanda, with budgets and orders that secateur chooses."""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from perplexity import prose_of, with_error
from torch import Tensor, nn

import secateur
from secateur.language import losses_of, windows_of

Recipe = dict[str, Any]
SHARE = 0.6


def by_wanda(**budget: object) -> Recipe:
    rule = {"kinds": "linear", "by": "wanda", **budget}
    return {"rules": [rule, {"names": "lm_head.weight", "exclude": True}]}


def by_owl(model: nn.Module, batches: list[Tensor]) -> Recipe:
    return secateur.with_outliers(model, by_wanda(per_row=SHARE, shares="owl"), batches)


def by_sensitivity(model: nn.Module, batches: list[Tensor]) -> Recipe:
    shares = [SHARE - 0.1, SHARE, SHARE + 0.1]
    table = secateur.sensitivity(
        model, batches[:1], by_wanda(per_row=0), sparsities=shares, by_block=True, progress=False
    )
    return table.recipe(weights=1 - SHARE)


def permuted(model: nn.Module, batches: list[Tensor]) -> Recipe:
    secateur.permute(model, by_wanda(pattern="2:4"), batches)
    return by_wanda(pattern="2:4")


METHODS: dict[str, Callable[[nn.Module, list[Tensor]], Recipe]] = {
    "2:4": lambda *_: by_wanda(pattern="2:4"),
    "2:4, permuted": permuted,
    "60%, even": lambda *_: by_wanda(per_row=SHARE),
    "60%, by OWL": by_owl,
    "60%, by sensitivity": by_sensitivity,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8, plain or in gzip")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--only", nargs="+", choices=METHODS, metavar="METHOD", help="rows to run")
    options = parser.parse_args()

    library: Any = transformers
    dense = library.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    tokenizer = library.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(prose_of(options.text), verbose=False).input_ids)
    first, second = tokens.tensor_split(2)
    batches, evaluation = (
        [one[None] for one in windows_of(first, 4, 512)],
        windows_of(second, 8, 512),
    )

    print("| Method | Perplexity | Against the first of its kind | CPU seconds to choose |")
    print("|---|---|---|---|")
    plain: dict[str, Tensor] = {}
    for name in options.only or METHODS:
        model, start = copy.deepcopy(dense), time.process_time()
        recipe = METHODS[name](model, batches)
        seconds = time.process_time() - start
        pruner = secateur.Pruner(model, recipe)
        with pruner.calibrating():
            for batch in batches:
                model(batch, use_cache=False, logits_to_keep=1)
        pruner.next_round()
        pruner.remove()
        losses = losses_of(model, evaluation)
        change = losses - plain.setdefault(name.partition(",")[0], losses)
        figures = f"{with_error(losses, 1)} | {with_error(change, 3)} | {seconds:.0f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

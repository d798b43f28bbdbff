"""A language model as it loads, generating text on the CPU, beside the same model in eager torch.

    pip install transformers
    python -m benchmarks.models.generate [--model NAME] [--prompt 47] [--new 24]

It is timed under `optimize`, with and without `freeze`. Each one's logits are compared with those
of the model in fp32, on the same tokens, over several prompts.
"""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import cubek
from benchmarks.cpu.race import tune
from cubek.cli.display import print_table

PROMPTS = 8  # the error of one is mostly chance


def logits(model: Any, tokens: torch.Tensor, prompt: int) -> torch.Tensor:
    """By the calls that generating makes: the prompt, and then a token at a time."""
    cache, found = None, []
    for part in (tokens[:, :prompt], *tokens[:, prompt:].split(1, 1)):
        out = model(part, past_key_values=cache, logits_to_keep=1)
        cache = out.past_key_values
        found.append(out.logits.double())
    return torch.cat(found)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", type=int, default=47)
    parser.add_argument("--new", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trials", type=int, help="the sweep's own default, if not given")
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    given = parser.parse_args()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, given.model)
    models = {"eager": load(), "optimize": load(), "freeze": load()}
    text = transformers.AutoTokenizer.from_pretrained(given.model)(__doc__ * 9, return_tensors="pt")
    prompt = text.input_ids[:, : given.prompt]

    def generate(model: Any) -> Any:
        lengths = {"min_new_tokens": given.new, "max_new_tokens": given.new}
        return model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths
        )

    cubek.use(cubek.Table())
    with cubek.capture() as seen:
        tokens = generate(models["eager"])
        generate(cubek.optimize(models["freeze"], freeze=True))
    with tempfile.TemporaryDirectory() as scratch:
        seen.write(shapes := Path(scratch, "shapes.toml"))
        tuned = tune([[str(shapes)]], given.db, given.trials)
    cubek.use(tuned.served)
    cubek.optimize(models["optimize"])
    texts = [text.input_ids[:, 11 * at :][:, : tokens.shape[1]] for at in range(PROMPTS)]
    exact, *found = (
        torch.cat([logits(model, each, given.prompt) for each in texts])
        for model in (load(dtype=torch.float32), *models.values())
    )
    errors = {
        name: float((own - exact).norm() / exact.norm())
        for name, own in zip(models, found, strict=True)
    }
    times: dict[str, list[float]] = {name: [] for name in models}
    for turn in range(given.rounds + 1):
        for name in list(models)[:: -1 if turn % 2 else 1]:
            times[name].append(timeit.timeit(partial(generate, models[name]), number=1))

    def row(name: str) -> list[str]:
        pairs = list(zip(times["eager"], times[name], strict=True))[1:]  # the first warms up
        speed = statistics.median(eager / own for eager, own in pairs)
        ms = statistics.median(own for _, own in pairs) * 1e3
        return [name, f"{ms:.0f}", f"{speed:.2f}x", f"{errors[name]:.2e}"]

    print(tuned.heading(given.model, str(models["eager"].dtype)), end="\n\n")
    print_table(("model", ">ms", ">speed", ">logits' error"), map(row, models))


if __name__ == "__main__":
    main()

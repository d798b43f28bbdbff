"""The jobs that whole models are timed on. Inputs are random, with fixed seeds."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

Request = dict[str, Tensor]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NEW_TOKENS = 24


@dataclass(frozen=True)
class Job:
    model: str
    kind: str  # transformers' class for it
    request: Callable[[random.Random], Request]
    counts: tuple[int, int]  # of the requests that it is tuned on, and of the others that are timed
    burst: int = 1  # of those, in a round
    generates: bool = False

    def load(self, **options: Any) -> Any:
        return getattr(transformers, self.kind).from_pretrained(self.model, **options).eval()

    def requests(self) -> tuple[list[Request], list[Request]]:
        torch.manual_seed(0)
        draws = random.Random(0)
        tuned_on, timed = ([self.request(draws) for _ in range(count)] for count in self.counts)
        return tuned_on, timed

    def answer(self, model: Any, request: Request) -> Any:
        if not self.generates:
            return model(**request)[0]
        out = model.generate(
            **request, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        return list(zip(out.logits, out.sequences[0, -NEW_TOKENS:], strict=True))

    def examples(self, requests: list[Request]) -> Any:
        """As `cubek.tune` takes them."""
        if self.generates:
            return lambda model: [self.answer(model, each) for each in requests]
        return requests

    def exported(self, folder: Path) -> Path:
        """Its ONNX file, which is made once. The sizes of a text are left open."""
        if (path := folder / f"{self.model.partition('/')[2]}.onnx").exists():
            return path
        names = list(example := self.request(random.Random(1)))
        model = self.load(attn_implementation="eager")  # which ONNX Runtime has fusions for

        class Positional(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Tensor) -> Any:
                return self.model(**dict(zip(names, tensors, strict=True)))[0]

        axes = {name: {0: "batch", 1: "tokens"} for name in names if name != "pixel_values"}
        torch.onnx.export(
            Positional().eval(), tuple(example.values()), draft := path.with_suffix(".draft"),
            input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False,
        )  # fmt: skip
        return draft.rename(path)


def _image(draws: random.Random) -> Request:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def _texts(most: int, tokens: tuple[int, int], draws: random.Random) -> Request:
    """Up to `most`, padded to the longest."""
    lengths = torch.tensor([draws.randint(*tokens) for _ in range(draws.randint(1, most))])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 30000, mask.shape) * mask, "attention_mask": mask}


JOBS = {
    "resnet": Job("microsoft/resnet-50", "AutoModelForImageClassification", _image, (1, 4)),
    "mixed": Job(MINILM, "AutoModel", partial(_texts, 8, (8, 96)), (40, 20), 2),
    "short": Job(MINILM, "AutoModel", partial(_texts, 1, (6, 24)), (40, 40), 8),
    "vit": Job("google/vit-base-patch16-224", "AutoModelForImageClassification", _image, (1, 2)),
    "generate": Job(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", partial(_texts, 1, (36, 56)),
        (1, 1), generates=True,
    ),
}  # fmt: skip

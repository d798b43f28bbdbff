"""A config's model, as transformers' own code builds it, with no weights and no network."""

import copy
import itertools
import os
import reprlib
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from cubek.core.errors import InputError
from cubek.core.types import TYPES
from cubek.workloads.models.folder import USE_CAPTURE, text_configs

_MAX_MODULES = 50_000  # the largest published models have a few thousand
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "CAUSAL_LM",
)


def cause_of(error: Exception) -> str:
    inner = error.__cause__ or error  # a config's validation wraps the fault in a long preamble
    return f"{type(inner).__name__}: {' '.join(str(inner).split())[:200]}"


@contextmanager
def built_model(values: dict[str, Any], dtype: str, note: Callable[[str], None]) -> Iterator[Any]:
    """The model on the meta device. Inside, transformers is offline and quiet."""
    try:
        import transformers
        from huggingface_hub import constants
    except ImportError:
        raise InputError(
            "a model's config is read by transformers, which is not installed; "
            "run `pip install 'cubek-tune[models]'`"
        ) from None
    if "auto_map" in values:
        note("the code that auto_map names is not run; the layers are those of transformers")
    with ExitStack() as stack:
        stack.enter_context(_set(vars(constants), "HF_HUB_OFFLINE", True))
        stack.enter_context(_set(os.environ, "USE_HUB_KERNELS", "NO"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        yield _first_that_builds(transformers, values, dtype, note)


@contextmanager
def _set(settings: MutableMapping[str, Any], name: str, value: object) -> Iterator[None]:
    before = {name: settings[name]} if name in settings else {}
    settings[name] = value
    try:
        yield
    finally:
        del settings[name]
        settings.update(before)


def _first_that_builds(
    transformers: Any, values: dict[str, Any], dtype: str, note: Callable[[str], None]
) -> Any:
    """The whole model, or else the language model inside it."""
    faults: list[str] = []
    release = f"transformers {transformers.__version__}"
    for each in text_configs(values):
        if (kind := str(each.get("model_type"))) not in transformers.CONFIG_MAPPING:
            faults.append(
                f"{release} does not know model_type {reprlib.repr(kind)}, and a model's own code "
                "is never run; upgrade transformers"
            )
            continue
        try:
            with torch.device("meta"), register_module_module_registration_hook(_module_limit()):
                config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(each))
                if getattr(text := config.get_text_config(), "pad_token_id", None):
                    text.pad_token_id = 0  # a family's default may lie outside a small vocabulary
                # Left to choose, transformers may load a kernel from the Hub.
                model = _model_class(transformers, config, note)._from_config(
                    config,
                    dtype=getattr(torch, TYPES[dtype].torch_name),
                    attn_implementation="eager",
                )
        except InputError:
            raise
        except Exception as error:  # each family refuses a bad value in its own way
            faults.append(f"{release} cannot build it ({cause_of(error)}); correct that")
            continue
        if faults:
            note(f"only the language model is derived, since {faults[0]}, or {USE_CAPTURE}")
        return model.eval()
    raise InputError(f"{faults[0]}, or {USE_CAPTURE}")


def _module_limit() -> Callable[..., None]:
    count = itertools.count()

    def check(*_: object) -> None:
        if next(count) > _MAX_MODULES:
            raise InputError(f"too large, with over {_MAX_MODULES:,} modules; check its counts")

    return check


def _model_class(transformers: Any, config: Any, note: Callable[[str], None]) -> Any:
    """The one that the config names, or else the one with a head over the vocabulary."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for task in (*(f"FOR_{task}_" for task in _TASKS), ""):
        if found := getattr(transformers, f"MODEL_{task}MAPPING").get(type(config), None):
            found = found[0] if isinstance(found, tuple) else found
            if config.architectures:
                note(f"{reprlib.repr(config.architectures)} is built as {found.__name__}")
            return found
    raise LookupError("architectures names none of its classes")


def checkpoint_namer(model: Any) -> Callable[[str], str]:
    """Gives a weight's name in a checkpoint, which is often that of an older release."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model, add_legacy=False)[::-1]
    # Weights are split before they are renamed, as when the model is saved.
    steps.sort(key=lambda step: not hasattr(step, "operations"))
    backwards = [step.reverse_transform() for step in steps]

    def name_of(name: str) -> str:
        for step in backwards:
            name = step.rename_source_key(name)[0]
        return name.replace("*", "0")

    return name_of

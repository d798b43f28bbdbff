"""Opening the optimized models that version 0.1.0 saved, which name this module's members."""

from typing import Any

from cubek.runtime.intercept.doors import attach


class _Probes:
    pass


class _blank_forward:
    """It was a module's `forward`. The module gets a door in its place."""

    replicate = None

    def __init__(self, name: str) -> None:
        pass

    def __setstate__(self, saved: dict[str, Any]) -> None:
        module = saved["module"]

        def set_module_state(state: dict[str, Any]) -> None:
            del (
                vars(module)["__setstate__"],
                state["forward"],
                state["_replicate_for_data_parallel"],
            )
            module.__setstate__(
                state | ({"forward": saved["previous"]} if saved["previous"] else {})
            )
            if saved["probes"] or "weight" in state["_parameters"]:
                attach(module, is_root=bool(saved["probes"]))

        # The module's own state holds this object, so it is set later.
        vars(module)["__setstate__"] = set_module_state

"""Settings that their libraries keep in private. Each function receives the module."""

from typing import Any


def get_pandas(config: Any) -> dict[str, Any]:
    roots = ((key, *config._get_root(key)) for key in config._registered_options)
    return {key: root[name] for key, root, name in roots}


def set_pandas(config: Any, options: dict[str, Any]) -> None:
    for key, present in get_pandas(config).items():
        if key in options and options[key] != present:
            config.set_option(key, options[key])


def get_accelerate(state: Any) -> list[dict[str, Any]]:
    owners = (state.PartialState, state.AcceleratorState, state.GradientState)
    return [dict(owner._shared_state) for owner in owners]


def set_accelerate(state: Any, shared: list[dict[str, Any]]) -> None:
    owners = (state.PartialState, state.AcceleratorState, state.GradientState)
    for owner, values in zip(owners, shared, strict=True):
        owner._shared_state.clear()
        owner._shared_state.update(values)

"""Checks a graph's ``variables`` and ``ops`` against its model. Runs on the loading thread."""

from collections.abc import Iterable, Mapping, Sequence

from engine.errors import InvalidArgumentError, UnknownTensorError
from engine.execution.backend import Executor
from engine.model import ModelSummary
from engine.options import Variable, format_suggestions
from engine.state.ownership import Updates
from engine.state.variables import Binding
from engine.tensors.convert import ConversionError, to_tensor
from engine.tensors.spec import Array, Specs


def bind_variables(
    variables: Mapping[str, Variable],
    initializer_values: Mapping[str, Array],
    signature: Executor | ModelSummary,
    initializers: Sequence[str],
) -> list[Binding]:
    """``initializer_values`` holds the values of the initializers that became inputs."""
    inputs = Specs((*signature.inputs, *signature.overridable))
    input_names = set(inputs.names)
    bindings: dict[str, Binding] = {}
    input_names = set(inputs.names)
    for key, variable in variables.items():
        if key not in input_names:
            suggestions = format_suggestions(key, [*inputs.names, *initializers])
            raise UnknownTensorError(f"variables: no input or initializer {key!r}; {suggestions}")
        spec, name = inputs[key], variable.name or key
        if spec.containers:
            raise InvalidArgumentError(f"a variable must be a tensor, and {key!r} is {spec}")
        if name in bindings:
            raise InvalidArgumentError(f"two inputs are bound to the same variable {name!r}")
        if variable.update is not None:
            update = signature.outputs[variable.update]
            if update.containers or update.dtype != spec.dtype:
                raise InvalidArgumentError(
                    f"variable {key!r} is {spec}, but its update {update.name!r} is {update}"
                )
        initial = initializer_values.get(key) if variable.initial is None else variable.initial
        try:
            initial = None if initial is None else to_tensor(initial, spec)
        except ConversionError as error:
            raise error.with_context(f"the initial value of variable {key!r}", spec) from None
        bindings[name] = Binding(name, spec, variable.update, initial)
    return list(bindings.values())


def collect_updates(
    variables: Mapping[str, Variable], ops: Mapping[str, Mapping[str, str]]
) -> Updates:
    """``ops`` are resolved. An op that assigns a variable with no binding names it explicitly."""
    updates = {name: True for assignments in ops.values() for name in assignments}
    for key, variable in variables.items():
        name = variable.name or key
        if variable.update is not None or name in updates:
            updates[name] = variable.name is not None
    return updates


def resolve_op(
    op: str,
    assignments: Mapping[str, str],
    bindings: Sequence[Binding],
    existing_names: Iterable[str],
) -> dict[str, str]:
    """An op's variables by their names in the session. It may also use their inputs' names."""
    names = {name: name for name in existing_names}
    names.update((binding.spec.name, binding.name) for binding in bindings)
    names.update((binding.name, binding.name) for binding in bindings)
    for name in assignments:
        if name not in names:
            raise UnknownTensorError(
                f"op {op!r}: no variable {name!r}; {format_suggestions(name, names)}"
            )
    return {names[name]: tensor for name, tensor in assignments.items()}

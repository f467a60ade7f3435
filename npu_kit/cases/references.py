"""Make a call of a user's reference from tensors that were computed elsewhere."""

from collections.abc import Callable
from typing import Any

from npu_kit.cases.case import Case
from npu_kit.core.records import Call, on_cpu
from npu_kit.errors import BadInput
from npu_kit.ops.own.example import Example
from npu_kit.ops.own.program import flat_results


def given_to_reference(
    reference: Callable[..., Any],
    inputs: Any,
    kwargs: dict[str, Any],
    outputs: Any,
    upstream: Any,
    grads: list[Any],
    keywords: dict[str, Any],
) -> tuple[Case, Call, list[Any], list[Any]]:
    """Return the case and the call, with the outputs and the inputs' gradients in the order that the call has them."""
    args = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(grads) > len(args):
        raise BadInput(
            f"{len(grads)} grad_inputs are more than the {len(args)} inputs. Give one gradient, or None, for each "
            "input."
        )
    trained = {at: on_cpu("inputs", args[at])[0].requires_grad_() for at, grad in enumerate(grads) if grad is not None}
    op = Example.of(reference, None, [trained.get(at, x) for at, x in enumerate(args)], kwargs)
    by_input = {id(x): grads[at] for at, x in trained.items()}
    arriving = on_cpu("grad_outputs", upstream) if trained else []
    count, tensors = len(op.output_names), on_cpu("inputs", op.arguments.tensors)
    call = Call(op, tensors, {}, arriving + [None] * (count - len(arriving)) if trained else None)
    op.expect(len(arriving) <= count, f"it has {count} outputs, but {len(arriving)} grad_outputs were given")
    for name, grad, shape in zip(op.output_names, arriving, call.output_shapes, strict=False):
        op.expect_shape(f"the gradient of {name}", grad, shape, optional=True)
    (case := Case.of_call(op, call, **keywords)).check_names()
    results = on_cpu("outputs", list(flat_results(outputs).values()))
    for name in op.output_names[len(results) :]:
        own = name.removesuffix(" afterwards")
        op.expect(own != name, f"its results are {', '.join(op.output_names)}, but {len(results)} were given")
        remedy = f'Add what {own} held afterwards to the outputs; or, if it is only scratch, pass reuses="{own}"'
        op.expect(name.lower() in case.scratch, f"the reference writes to {own}. {remedy}")
        results.append(tensors[op.input_names.index(own)])
    return case, call, results, [by_input.get(id(x)) for x in op.arguments.tensors]

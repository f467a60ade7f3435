"""One test method for each dtype and storage format."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from npu_kit.dtypes import dtype_name


def _marker(kind: str) -> Callable[..., Callable[[Any], Any]]:
    def mark(*values: Any) -> Callable[[Any], Any]:
        def decorate(test: Any) -> Any:
            test.axes = {**getattr(test, "axes", {}), kind: values}
            return test

        return decorate

    return mark


Dtypes, Formats = _marker("dtype"), _marker("format")


def _bound(test: Any, keywords: dict[str, Any]) -> Callable[[Any], Any]:
    return lambda self: test(self, **keywords)


def instantiate_tests(cls: type) -> type:
    """Turn `test_x` into `test_x_float16_29` and so on. A value goes to the parameter whose name contains its kind."""
    for name, test in list(vars(cls).items()):
        if axes := dict(sorted(getattr(test, "axes", {}).items())):
            parameters = inspect.signature(test).parameters
            receivers = [next(parameter for parameter in parameters if kind in parameter) for kind in axes]
            device = {"device": "npu"} if "device" in parameters else {}
            for values in itertools.product(*axes.values()):
                keywords = device | dict(zip(receivers, values, strict=True))
                setattr(cls, "_".join([name, *map(dtype_name, values)]), _bound(test, keywords))
            delattr(cls, name)
    return cls

"""Private parts of Colab's `google.colab` package.

Secrets, Drive, uploads and `eval_js` ask Colab's page through the kernel's own sockets, and
Hugging Face's hub asks for a secret by itself. A worker has no sockets, so the kernel asks for it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.introspection import running_shell

_MESSAGES = "google.colab._message"
_REQUESTS = ("send_request", "read_reply_from_input", "blocking_request")
# A worker's `shell.parent_header`. It stands for the request that the kernel is running.
THIS_REQUEST = {"header": {"session": "the kernel's"}}


@contextlib.contextmanager
def requests_sent_by(call_in_kernel: Callable[..., Any]) -> Iterator[None]:
    """`call_in_kernel` takes a function and its arguments."""

    def forward(name: str, usual: Any, *args: Any, **kwargs: Any) -> Any:
        return call_in_kernel(_request, name, *args, **kwargs)

    module = sys.modules.get(_MESSAGES)
    with contextlib.ExitStack() as stack:
        for name in (name for name in _REQUESTS if hasattr(module, name)):
            stack.enter_context(wrapped_method(module, name, functools.partial(forward, name)))
        yield


def _request(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("parent") == THIS_REQUEST:
        kwargs["parent"] = running_shell().parent_header
    return getattr(sys.modules[_MESSAGES], name)(*args, **kwargs)

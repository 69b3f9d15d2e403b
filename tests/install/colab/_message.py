"""Colab asks its page through the kernel's own sockets. Here the question is a prompt."""

from IPython import get_ipython

_questions = []


def send_request(kind, body, parent=None):
    application = get_ipython().kernel.parent
    assert parent in (None, application.kernel.shell.parent_header)
    _questions.append(f"{kind} {body}")
    return len(_questions) - 1


def read_reply_from_input(number, timeout_sec=None):
    return get_ipython().kernel.raw_input(_questions[number])


def blocking_request(kind, request="", timeout_sec=5, parent=None):
    return read_reply_from_input(send_request(kind, request, parent=parent), timeout_sec)

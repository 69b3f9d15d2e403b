"""Reads one line of device assert text, and says what the known conditions mean."""

import html
import re
from dataclasses import dataclass

# Lines come in millions, so these are anchored on literal text and never scan twice.
_THREAD = re.compile(
    r": ?(?:block|global id): ?\[[\d, ]+\], ?(?:thread|local id): ?\[[\d, ]+\]:? ?Assertion"
    r"(?P<printf> failed: )?"
)
_ROCM = ": Device-side assertion `"
_ROOT = re.compile(r"[A-Za-z]:[/\\]|(?<!\.)\.\./|(?<![\d])/|(?<=\d)/(?=\D)")
_PRINTF = "[CUDA_KERNEL_ASSERT] "
LONGEST_LINE = 4096


@dataclass(frozen=True)
class Line:
    """`before` is other output that the driver's line was glued to."""

    before: str
    file: str
    function: str
    condition: str
    detail: str | None = None


def without_thread(line: str) -> str:
    """The same for every thread that failed one assert."""
    return _THREAD.sub(r": block: [0], thread: [0] Assertion\g<printf>", line, count=1)


def parse(line: str) -> Line | None:
    line, detail = line.rstrip(), None
    if match := _THREAD.search(line):
        where, rest = line[: match.start()], line[match.end() :]
        if match["printf"]:
            condition, _, detail = rest.removeprefix("`").partition("`: ")
            condition = condition.removesuffix("`")
        elif rest.endswith("failed."):
            condition = rest.removesuffix("failed.").strip()
            quoted = len(condition) > 1 and condition[0] == condition[-1] == "`"
            condition = condition[1:-1] if quoted else html.unescape(condition)
        else:
            return None
    elif _ROCM in line and line.endswith("' failed."):
        where, _, condition = line.removesuffix("' failed.").partition(_ROCM)
    else:
        return None
    before, file, function = _where(where)
    return Line(before.removesuffix(_PRINTF), file, function, condition, detail or None)


def _where(text: str) -> tuple[str, str, str]:
    head, tail = text[:-1024], text[-1024:]
    ends = [m.end() for m in re.finditer(r"(?:\.[A-Za-z]{1,4}|unknown|>):\d+(?=:|$)", tail)]
    if not ends:
        return head, "", tail
    function = tail[ends[-1] :].removeprefix(":").strip()
    path = tail[: ends[-1]].rpartition(":")[0]
    if path.endswith(">") and "<" in path:
        start = path.rindex("<")
    elif path.endswith("unknown"):
        start = len(path) - len("unknown")
    else:
        start = len(path) - len(re.match(r"[\w.+@~/\\-]*(?::[A-Za-z])?", path[::-1])[0])  # type: ignore[index]
        # The driver's paths are absolute, or start with "../". A word before that is not theirs.
        if root := _ROOT.search(path, start):
            start = root.start()
    return head + path[:start], path[start:], function


_INDEX = "An index is out of range"
_COMPILED_NAN = "NaN or Inf found"
_MEANINGS = (
    (r"srcIndex < srcSelectDimSize", f"{_INDEX} in an embedding or `index_select`"),
    (r"vectorized gather kernel", f"{_INDEX} in an embedding, `gather` or `x[index]`"),
    (r"scatter add", f"{_INDEX} in `scatter_add`"),
    (r"embedding_renorm_", f"{_INDEX} in an embedding with `max_norm`"),
    (r"numRows", f"{_INDEX} in an `EmbeddingBag`"),
    (r"^end >= begin", "The offsets of an `EmbeddingBag` decrease, or run past its indices"),
    (
        r"idx_dim >= 0|indexValue >= 0",
        f"{_INDEX} in `gather`, `scatter`, `one_hot` or an embedding",
    ),
    (r"sizes\[i\]", f"{_INDEX} in `x[index]`"),
    (r"dstIndex <", f"{_INDEX} in `index_add` or `index_reduce`"),
    (r"index_copy_", f"{_INDEX} in `index_copy`"),
    (r"idx >= -self_dim_size", f"{_INDEX} in `index_fill`"),
    (r"index_select\(\)", f"{_INDEX} in `index_select` of a sparse tensor"),
    (r"cuda_take_put_kernel", f"{_INDEX} in `take` or `put_`"),
    (r"totalElements <= srcSize", "The mask of `masked_scatter` selects more than its source has"),
    (r"< n_classes|target_k >= 0", "A label is negative, or not less than the number of classes"),
    (r"^one_hot:", "A label of `one_hot` is negative, or not less than `num_classes`"),
    (r"input_val >= zero|input >= 0\. ", "An input of `BCELoss` is NaN or outside 0 to 1"),
    (r"target_val >= zero", "A target of `BCELoss` is NaN or outside 0 to 1"),
    (
        r"probability tensor|\(val\)|\bval (<|>=) zero|\(val, zero\)",
        "A probability given to `multinomial` is NaN, infinite or negative",
    ),
    (
        r"sum of probabilities|sum > accZero|cumdist\[",
        "A row of probabilities given to `multinomial` has no finite, positive sum",
    ),
    (r"0 <= p\d && p\d <= 1", "A probability given to `bernoulli` is NaN or outside 0 to 1"),
    (r"Poisson rate", "A rate given to `poisson` is NaN or negative"),
    (r"elements of std", "A standard deviation given to `normal` is NaN or negative"),
    (r"result_size == cumsum", "The counts of `repeat_interleave` do not add up to `output_size`"),
    (r"^repeat >= 0", "A count of `repeat_interleave` is negative"),
    (r"outputImageSize", f"{_INDEX} in max unpooling"),
    (r"gradInput\.size", f"{_INDEX} in the backward of a fractional max pool"),
    (r"lengths_data\[", "A segment of `segment_reduce` has a negative length"),
    (r"^cond && message$", "The indices of a compressed sparse tensor break an invariant"),
    (
        r"gemm dimension|expected offset|multiple of 16",
        "The offsets of a grouped matmul are invalid",
    ),
    (r"!isnan\((data|tailPtr)", "A tensor given to an NCCL collective holds NaN"),
    (_COMPILED_NAN, "A compiled kernel met NaN or infinity"),
    (r"overflow detected", "Integer arithmetic overflowed in a Triton kernel"),
    (r"outputSliceSize", "`topk` failed a check of its own workings"),
    (
        r"^$|^input\[0\] != ",
        "A check on a tensor failed, in `multinomial`, `normal`, an accumulating or "
        "deterministic index write, or `torch._assert_async`",
    ),
)
_COMPILED = re.compile(r"index out of bounds: .*?(?: < (?P<size>\d+)L*)?$")


def is_compiled(condition: str) -> bool:
    """Whether this is a check that `torch.compile` writes into its kernels."""
    return bool(_COMPILED.search(condition)) or _COMPILED_NAN in condition


def meaning(condition: str) -> str | None:
    if match := _COMPILED.search(condition):
        if match["size"] is None:
            return f"{_INDEX} in a compiled kernel"
        size = int(match["size"][:30])
        return f"{_INDEX} in a compiled kernel, for a dimension of size {size}"
    return next((words for pattern, words in _MEANINGS if re.search(pattern, condition)), None)

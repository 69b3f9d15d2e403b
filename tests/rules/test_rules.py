"""Every op that has a rule takes its valid extremes, and is stopped one step beyond them."""

import random
from pathlib import Path

import pytest
import torch

import gpu
from diagnose.cells import DEVICE, cpu_only
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.report import GuardError
from ipycudaguard.rules.launch import targets
from ipycudaguard.rules.ops import RULES
from ipycudaguard.rules.ops.structures import group_requirements
from ipycudaguard.rules.reading import first_broken
from rules.examples import NEEDS_A_CARD, call, example, ones, scatter, t
from rules.table import UNCHECKED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
aten = torch.ops.aten


# Plain PyTorch accepts their bad values on the CPU, or crashes, so it is no oracle for them.
UNSAFE = (
    "_ctc",
    "segment",
    "fractional",
    "adaptive",
    "max_pool3d",
    "_convert",
    "sparse",
    "_sparse",
    *(["linalg_ldl_solve"] if torch.__version__ < "2.13" else []),
)

TARGETS = [x for x in targets() if x.key == DEVICE.upper() and not x.label.startswith(NEEDS_A_CARD)]
if DEVICE == "cpu" or gpu.real():
    TARGETS += [x for x in targets() if x.key == f"Sparse{DEVICE.upper()}"]
else:  # The simulator has no sparse tensors.
    TARGETS = [x for x in TARGETS if not x.label.startswith(("sparse", "_sparse"))]


@pytest.mark.parametrize("target", TARGETS, ids=lambda x: f"{x.name}-{x.key}")
def test_the_edges_of_the_rule(target):
    arguments, good, bad = example(target)
    for value in good:
        with checking():
            checked = call(target, arguments(value))
        torch.testing.assert_close(checked, call(target, arguments(value)), equal_nan=True)
    for value in bad:
        with pytest.raises(GuardError) as caught, checking():
            call(target, arguments(value))
        report = caught.value.report
        assert report.op == target.label
        assert report.kind == "count" or report.offender.bad_count >= 1
        assert "None" not in report.headline and not [n for n in report.notes if "failed" in n]
        if DEVICE != "cpu":
            assert isinstance(caught.value, RuntimeError)
            torch.cuda.synchronize()
        elif not target.name.removeprefix("aten::").startswith(UNSAFE):
            with pytest.raises((IndexError, RuntimeError)) as plain:
                call(target, arguments(value))
            assert isinstance(caught.value, plain.type)


def test_every_op_that_can_fault_has_a_rule_or_a_reason():
    listed = Path(__file__).with_name("faulting-ops.txt").read_text().splitlines()[1:]
    ruled = {name for rule in RULES for name in rule.ops.split()}
    excused = {name for names in UNCHECKED for name in names.split()}
    assert set(listed) == ruled | excused
    assert not ruled & excused


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_composites_reach_a_check(mode):
    F, scores, bad = torch.nn.functional, ones(2, 4), t([0, 4])
    calls = (
        lambda: F.embedding_bag(bad, ones(4, 3), t([0]), padding_idx=1),
        lambda: F.embedding(bad, ones(4, 3), max_norm=1.0),
        lambda: torch.take_along_dim(ones(4), bad),
        lambda: F.cross_entropy(scores, bad),
        lambda: F.cross_entropy(scores, bad, label_smoothing=0.1),
        lambda: F.nll_loss(ones(1, 4, 2), bad[None]),
        lambda: F.one_hot(bad - 1),
        lambda: F.multilabel_margin_loss(ones(2), bad),
        lambda: F.ctc_loss(-ones(5, 1, 4), bad[None], [5], [2]),
        lambda: F.ctc_loss(-ones(5, 1, 4), bad, t([5]), t([2])),
        lambda: ones(2).repeat_interleave(bad, output_size=3),
        lambda: torch.distributions.Categorical(ones(4), validate_args=False).log_prob(bad),
    )
    for bad_call in calls:
        with pytest.raises(GuardError), mode(), checking():
            bad_call()


def test_what_a_kernel_never_reads_may_be_anything():
    F, wild = torch.nn.functional, t([99])
    with checking():
        assert ones(4, 0)[wild].shape == (1, 0)
        assert ones(4, 2)[wild, t([False, False])].shape == (0,)
        assert ones(4, 2)[t([True, False, True, False]), t([1])].shape == (2,)
        assert F.nll_loss(ones(1, 4), t([255], torch.uint8), ignore_index=255).isnan()
        assert torch.take_along_dim(ones(4), t([], torch.int64)).shape == (0,)
        with pytest.raises(GuardError, match="Label 156"):
            F.nll_loss(ones(1, 4), t([156], torch.uint8))


def test_errors_of_shape_and_dtype_stay_pytorchs_own():
    calls = (
        lambda: ones(4).gather(3, t([9])),
        lambda: ones(4).index_select(0, t([9.0])),
        lambda: ones(4)[t([9]), t([9])],
        lambda: ones(2, 3).masked_scatter(t([True, True]), ones(1)),
    )
    for bad_call in calls:
        with pytest.raises((IndexError, RuntimeError)) as plain:
            bad_call()
        with pytest.raises(plain.type) as checked, checking():
            bad_call()
        assert str(checked.value) == str(plain.value)


def accepts(op, cuda, **arguments):
    (rule,) = (rule for rule in RULES if op in rule.ops.split())
    return first_broken(rule.requirements(arguments, cuda)) is None


@cpu_only
def test_each_device_has_its_own_rule():
    bag = {"weight": ones(4, 3), "mode": 0, "include_last_offset": True}
    trailing = bag | {"indices": t([0, 1, 9]), "offsets": t([0, 2])}
    overrun = bag | {"indices": t([0, 1, 2]), "offsets": t([0, 7])}
    assert [accepts("_embedding_bag", cuda, **trailing) for cuda in (0, 1)] == [True, False]
    assert [accepts("_embedding_bag", cuda, **overrun) for cuda in (0, 1)] == [False, True]
    assert not accepts("_embedding_bag", True, **overrun | {"offsets": t([0, 2, 1, 3])})

    ended = {"self": ones(1, 4), "target": t([[0, -2, 9, 0]])}
    assert [accepts("multilabel_margin_loss_forward", c, **ended) for c in (0, 1)] == [False, True]
    rounded = {"self": ones(1), "p": t([1 + 1e-12], torch.float64)}
    assert [accepts("bernoulli_.Tensor", cuda, **rounded) for cuda in (0, 1)] == [False, True]
    unsafe = {"self": ones(4), "indices": [t([9])], "accumulate": True, "unsafe": True}
    assert [accepts("_index_put_impl_", cuda, **unsafe) for cuda in (0, 1)] == [False, True]

    negative = scatter(-1)
    assert not accepts("scatter_add", True, **negative)
    torch.use_deterministic_algorithms(True)
    try:
        assert [accepts("scatter_add", cuda, **negative) for cuda in (0, 1)] == [False, True]
        assert not accepts("scatter_reduce.two", True, **negative, reduce="amax")
        assert not accepts("scatter.value", True, **negative)
    finally:
        torch.use_deterministic_algorithms(False)


@cpu_only
@pytest.mark.parametrize(
    ("ends", "said"),
    [
        ([16, 32], None),
        ([16, 29], None),
        ([24, 8], "smaller"),
        ([16, 64], "range"),
        ([3, 32], "multiple"),
    ],
)
def test_grouped_offsets(ends, said):
    left, right = ones(8, 32).bfloat16(), ones(8, 32).bfloat16().T
    broken = first_broken(group_requirements(left, right, t(ends, torch.int32)))
    assert (broken is None) if said is None else said in broken.headline


@cpu_only
@pytest.mark.parametrize("op", ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"])
def test_scaled_grouped_offsets(op, monkeypatch):
    if not hasattr(aten, op):
        pytest.skip("this torch lacks the op")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    names = [argument.name for argument in getattr(aten, op).default._schema.arguments]
    assert {"self", "mat2", "scale_a", "offs"} <= set(names)

    def verdict(dtype, *ends):
        left = torch.zeros(16, 32, dtype=torch.uint8).view(dtype)
        given = {"self": left, "mat2": left.T, "offs": t(ends, torch.int32)}
        return accepts(op, True, **dict.fromkeys(names) | given)

    assert verdict(torch.float8_e4m3fn, 16, 32) and verdict(torch.float4_e2m1fn_x2, 32, 64)
    assert not verdict(torch.float8_e4m3fn, 16, 64) and not verdict(torch.float8_e4m3fn, 8, 32)


@cpu_only
def test_compressed_invariants_agree_with_pytorch():
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        starts = [rng.choice([0, 0, 0, 1]), rng.randint(0, 3), rng.choice([3, 3, 3, 2])]
        plain = rng.sample(range(4), 3) if rng.random() < 0.8 else rng.choices(range(-1, 5), k=3)
        try:
            aten._validate_compressed_sparse_indices(True, t(starts), t(plain), 2, 4, 3)
            valid = True
        except RuntimeError:
            valid = False
        given = {"compressed_idx": t(starts), "plain_idx": t(plain), "dim": 4}
        assert accepts("_validate_compressed_sparse_indices", False, **given) == valid
        outcomes.add(valid)
    assert outcomes == {True, False}
    with checking():  # unsorted columns are safe, and SciPy makes them
        assert torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], (1, 2)).to_dense().sum() == 3


@cpu_only
def test_random_indexing_agrees_with_pytorch():
    rng, stopped = random.Random(0), 0
    for _ in range(600):
        x = ones(*rng.choices([1, 2, 3], k=3))
        index = tuple(
            rng.choice(
                [
                    slice(None),
                    t(rng.choices(range(-4, 4), k=rng.choice([0, 1, 2])), torch.int64),
                    t(rng.choices([True, False], k=size)),
                ]
            )
            for size in x.shape[: rng.randint(1, 3)]
        )
        try:
            plain = x[index].shape
        except IndexError as error:
            plain = "range" if "out of bounds" in str(error) else "shape"
        try:
            with checking():
                checked = x[index].shape
        except IndexError as error:
            checked = "range" if isinstance(error, GuardError) and plain != "shape" else "shape"
        assert checked == plain, index
        stopped += checked == "range"
    assert stopped > 50

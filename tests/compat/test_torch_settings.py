"""Each of torch's settings is copied to the worker and back, or is known to need no copying."""

import inspect
import re

import pytest
import torch

from diagnose import forks
from ipycudaguard.compat import torch_settings
from ipycudaguard.state import settings

# The setters in `torch._C` that no flag names, by the reason. Each is a regular expression.
OTHERS = {
    "Another row copies it": r"""_cuda_setDevice _cuda_setMemoryFraction _set_default_dtype
        _set_cu(blas|dnn)_allow_tf32 _set_deterministic_algorithms _set_float32_matmul_precision
        _set_fp32_precision_setter set_anomaly_enabled set_flush_denormal set_num_threads
        set_autocast_(cache_|cpu_|gpu_)?(enabled|dtype) _accelerator_hooks_set_current_device""",
    "It acts on one object": r"""_set_(conj|neg|tensor_metadata|storage_\w+|value_trace)
        _set_\w+_mutable_data_ptr _dispatch_set_report_error_callback
        _cuda_setCheckpointPoolState _set_fake_\w+ _set_real_tensor""",
    "It is for another kind of device": r"""set_autocast_(ipu|xla)_\w+ _set_onednn_allow_tf32
        _set_rocm_fa_preferred_backend _set_default_mobile_cpu_allocator""",
    "PyTorch sets it itself, for the length of a call": r"""_dispatch_tls_set_\w+
        _set_(cached_tensors_enabled|dispatch_mode|fwd_grad_enabled|graph_exec_group|tracing_state)
        _set_(meta_in_tls_dispatch_include|only_lift_cpu_tensors|\w*torch_function\w*)
        _set_dtensor_allow_implicit_replication _set_generator_metaclass
        _set_native_aot_unconditional_masked""",
    "It belongs to one process": r"""_set_(thread_name|worker_\w+) set_num_interop_threads
        _set_print_stack_traces_on_fatal_signal _cuda_setStream _cuda_setMemoryMetadata""",
    "It goes with kernels that are registered in one process": "_set_sdp_use_fa[34]",
    "It would make our own copies fail": "_cuda_set_sync_debug_mode",
    "Reading it starts CUDA, or nothing reads it": r"""_cuda_setCublas(Lt)?WorkspaceSize
        _set_default_tensor_type""",
    "It tunes a tool, and is not copied": r"""_(jit|debug|tracer|logging)_\w+ _cuda_tunableop_\w+
        _set_should_use_format_with_string_table _cudnn_set_conv_benchmark_empty_cache set_vital""",
}
FLAGS = {getter: setter for row in torch_settings.FLAGS.values() for getter, setter in row.items()}


def unknown_setters():
    known = "|".join([*FLAGS.values(), *" ".join(OTHERS.values()).split()])
    functions = (name for name, value in vars(torch._C).items() if inspect.isbuiltin(value))
    setters = (name for name in functions if re.search(r"(^|_)set_|^_cuda_set", name))
    return [name for name in setters if not re.fullmatch(known, name)]


def test_every_setting_of_this_torch_is_known(monkeypatch):
    assert unknown_setters() == [], "copy them in torch_settings.py, or give a reason here"
    monkeypatch.setattr(torch._C, "_set_something_new", print, raising=False)
    assert unknown_setters() == ["_set_something_new"]


@pytest.mark.skipif(
    torch.__version__ < "2.14" or not torch.version.cuda, reason="this torch lacks some flags"
)
def test_no_flag_is_misspelt():
    missing = {name for pair in FLAGS.items() for name in pair if not hasattr(torch._C, name)}
    newer = {"_get_native_aot_enabled", "_set_native_aot_enabled"}
    assert missing == (newer if torch.__version__ < "2.16" else set())


def test_changed_settings_are_copied_in_both_directions_without_a_word():
    program = """
        import json, sys, warnings, simcuda, torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from ipycudaguard.compat.torch_settings import FLAGS, ROWS
        from ipycudaguard.state import settings
        rows, cuda = {name: settings.LATE[name] for name in ROWS}, torch.backends.cuda
        getters = [name for row in FLAGS.values() for name in row if hasattr(torch._C, name)]
        def seen():
            flags = [repr(getattr(torch._C, name)()) for name in getters]
            return [*flags, torch.is_autocast_cache_enabled(), sys.float_info.min / 2 == 0]
        usual, before = settings.frozen(rows), seen()
        assert not simcuda.driver_touched()
        cuda.preferred_linalg_library("cusolver"), cuda.preferred_blas_library("cublaslt")
        block = sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], set_priority=True)
        block.__enter__()
        torch.backends.cudnn.benchmark_limit = 3
        torch.autograd.set_multithreading_enabled(False), torch.set_grad_enabled(False)
        torch.set_autocast_cache_enabled(False), torch.set_flush_denormal(True)
        torch.sparse.check_sparse_tensor_invariants.enable()
        changed, after = settings.frozen(rows), seen()
        warnings.simplefilter("error")
        for frozen, expected in ((usual, before), (changed, after)):
            settings.apply(rows, {n: settings.thaw(v) for n, v in frozen.items()}, strict=True)
            assert seen() == expected
        print(json.dumps(sum(a != b for a, b in zip(before, after))))
    """
    assert forks.output(program, "simulated") >= 10


def test_the_flags_are_copied_as_plain_data():
    rows = {name: settings.LATE[name] for name in torch_settings.FLAGS}
    assert [type(value) for value in settings.frozen(rows).values()] == [bytes] * len(rows)


def test_a_torch_that_moves_to_each_gpu_that_it_is_asked_about():
    program = """
        import json, simcuda, torch
        from ipycudaguard.compat.torch_settings import ROWS
        cuda, (get, put) = torch.cuda, ROWS["the share of each GPU's memory"]
        read, write = cuda.get_per_process_memory_fraction, cuda.set_per_process_memory_fraction
        # As torch 2.9 does.
        torch.__version__ = type(torch.__version__)("2.9.0")
        cuda.get_per_process_memory_fraction = lambda n: cuda.set_device(n) or read(n)
        cuda.set_per_process_memory_fraction = lambda to, n: cuda.set_device(n) or write(to, n)
        torch.ones(1, device=0)
        unused = get(torch), simcuda.contexts()
        put(torch, {1: 0.5})
        print(json.dumps([unused, get(torch), cuda.current_device()]))
    """
    assert forks.output(program, "simulated", SIMCUDA_GPUS="2") == [[{}, [0]], {"1": 0.5}, 0]

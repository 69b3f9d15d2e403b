"""The table of checks. A new check is one `Rule` in the file of its family."""

from ipycudaguard.rules.ops import indexing, losses, probabilities, structures

RULES = (*indexing.RULES, *losses.RULES, *probabilities.RULES, *structures.RULES)

# Ops that can fault on the device and have no rule of their own, each with the reason.
UNCHECKED = {
    "embedding_bag.padding_idx": "It calls `_embedding_bag`, which is checked.",
    "take_along_dim": "It calls `gather`, which is checked.",
    "cross_entropy_loss nll_loss_nd": "They call the `nll_loss` kernels, which are checked.",
    "multilabel_margin_loss": "It calls `multilabel_margin_loss_forward`, which is checked.",
    "ctc_loss.IntList ctc_loss.Tensor": "They call `_ctc_loss` or cuDNN's, which are checked.",
    "repeat_interleave.self_Tensor": "It calls `repeat_interleave.Tensor`, which is checked.",
    "_use_cudnn_ctc_loss.Tensor": "It asserts only in graph capture, when no value can be read.",
    "topk": "Its asserts test the kernel itself. Every input is valid, NaN too.",
}

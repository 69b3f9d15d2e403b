"""A correct program gives the same bytes, output, warnings and random streams when protected."""

PROGRAM = """
import hashlib, random, warnings, numpy as np, torch, transformers
from torch.nn import functional as F
warnings.simplefilter("always")
torch.manual_seed(0); random.seed(0); np.random.seed(0)
config = transformers.GPT2Config(
    vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    ids = torch.randint(50, (2, 8), device=device)
    loss = F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten())
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    print(loss.item())
print(torch.multinomial(torch.rand(4, 9, device=device), 3).tolist())
print(torch.bernoulli(torch.rand(5, device=device)).tolist())
print(ids[torch.tensor([1, 0], dtype=torch.uint8, device=device)].tolist())  # PyTorch warns.
streams = [torch.get_rng_state(), torch.cuda.get_rng_state()]
for tensor in (*model.parameters(), *streams):
    print(hashlib.sha1(tensor.detach().cpu().numpy().tobytes()).hexdigest())
print(random.random(), np.random.rand())
"""


def test_training_and_sampling(running):
    plain, protected = (running.get("cuda", name) for name in ("plain", ""))
    expected, seen = plain.ok(PROGRAM), protected.ok(PROGRAM)
    assert (seen.stdout, seen.displays) == (expected.stdout, expected.displays)
    warned = [
        [line.partition("Warning: ")[2] for line in o.stderr.splitlines() if "Warning: " in line]
        for o in (expected, seen)
    ]
    assert any("uint8" in line for line in warned[0]) and warned[0] == warned[1]
    assert " 0 launches checked" not in protected.ok("%cudaguard").stdout

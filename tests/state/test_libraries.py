"""Real training libraries give the same weights guarded and plain, bit for bit."""

import pytest

COMMON = """
import hashlib, tempfile, torch
torch.manual_seed(0)
folder = tempfile.TemporaryDirectory()
def weights(model):
    data = b"".join(t.detach().cpu().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()
"""
GPT2 = """
import transformers
config = transformers.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model, ids = transformers.GPT2LMHeadModel(config).to(device), torch.randint(1, 32, (16, 8))
"""
TRAINER = """
arguments = transformers.TrainingArguments(
    folder.name, max_steps=4, per_device_train_batch_size=4, report_to=[], disable_tqdm=True,
    save_steps=2, use_cpu=device == "cpu", optim="adamw_torch", dataloader_pin_memory=False,
)
rows = [dict(input_ids=row, labels=row) for row in ids]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)
"""
LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self, width):
        super().__init__(); self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout())
    def training_step(self, batch):
        loss = self.net(batch).pow(2).mean(); self.log("loss", loss); return loss
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), lr=0.01)
model, loader = Net(8), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True)
trainer = lightning.Trainer(
    max_epochs=2, accelerator=device, default_root_dir=folder.name, enable_progress_bar=False,
    enable_model_summary=False, logger=lightning.pytorch.loggers.CSVLogger(folder.name),
)
"""
LORA = """
import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
"""
LORA_STEP = """
model(ids.to(device), labels=ids.to(device)).loss.backward()
optimizer.step(); optimizer.zero_grad()
"""
DATASET = """
import datasets
datasets.disable_progress_bars()
datasets.Dataset.from_dict({"x": torch.randn(5000, 64).tolist()}).save_to_disk(folder.name)
data = datasets.load_from_disk(folder.name).with_format("torch")
model = torch.nn.Linear(64, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
DATASET_LOOP = """
subset = data.shuffle(seed=1).select(range(32)).map(lambda row: {"x": row["x"] * 2})
for batch in torch.utils.data.DataLoader(subset, batch_size=8):
    model(batch["x"].to(device)).pow(2).mean().backward(); optimizer.step(); optimizer.zero_grad()
print(type(data.data).__name__, any(folder.name in line for line in open("/proc/self/maps")))
"""
TRAIN = "print(trainer.train().training_loss)"
FIT = "trainer.fit(model, loader)"
RUNS = {
    "Trainer from a plain cell": ([GPT2, TRAINER], [TRAIN, TRAIN], "trainer.state.global_step"),
    "Trainer made in the cell": ([GPT2], [TRAINER + TRAIN], "trainer.train().training_loss"),
    "Lightning": (
        [LIGHTNING],
        [FIT, f"trainer.fit_loop.max_epochs = 3\n{FIT}"],
        "trainer.global_step, trainer.callback_metrics, model.trainer is trainer",
    ),
    "LoRA": ([GPT2], [LORA + LORA_STEP, LORA_STEP], "weights(model.merge_and_unload())"),
    "datasets": ([DATASET], [DATASET_LOOP], "subset[3]['x'].sum(), len(data)"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_same_weights(running, device, name):
    before, cells, more = RUNS[name]
    after = f"print(weights(model)); print({more}, weights(model), torch.rand(1, device=device))"
    guarded = running.assert_same(device, [COMMON, *before], cells, after)
    assert [line for o in guarded for line in (*o.notes, o.error) if line] == []

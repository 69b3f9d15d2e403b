"""The product from end to end in JupyterLab, on a real GPU if there is one, else the simulated."""

from playwright.sync_api import expect

from browser.lab import button
from session import test_scan

MODEL = """
    import torch
    table = torch.nn.Embedding(10, 4).to("cuda")
    batches = [torch.tensor(ids, device="cuda") for ids in ([[1, 2], [3, 4]], [[5, 10], [10, 6]])]
    done = []
"""
LOOP = """
    for step, ids in enumerate(batches):
        total = table(ids).sum().item()
        done.append(step)
"""


def test_a_plain_cell_is_protected_replayed_and_fixed(lab, gpu_kernel):
    fix = "table = torch.nn.Embedding(11, 4).to('cuda')"
    lab.open([MODEL + LOOP, fix, LOOP], kernel=gpu_kernel)
    lab.run(0)
    report = lab.output(0).locator(".cg-live").first
    expect(report).to_contain_text("Line 7, with step = 1")
    expect(report.locator(".cg-span")).to_have_text("table(ids)")
    expect(report).to_contain_text("%%cudaguard")
    assert lab.value("done") == "[0]"

    report.get_by_label("Replay mode").select_option("and trace the bad value")
    button(report, "Replay").click()
    expect(lab.output(0).locator(".cg-verdict")).to_have_text("Replay with a trace: reproduced")
    lab.wait_for_idle()

    lab.run(1, 2)
    assert lab.value("done") == "[0, 0, 1]"


def test_fail_inspect_keep_fix_rerun(lab, gpu_kernel):
    fix = "table = torch.nn.Embedding(11, 4).to('cuda')"
    lab.open([MODEL, f"\n    %%cudaguard{LOOP}", fix], kernel=gpu_kernel)
    lab.run(0, 1)
    report = lab.output(1).locator(".cg-live").first
    expect(report.locator(".cg-headline")).to_contain_text("table")
    expect(report).to_contain_text("Line 3, with step = 1")
    expect(report.locator(".cg-span")).to_have_text("table(ids)")
    expect(report.locator(".cg-facts")).to_contain_text("0 … 9")
    expect(report).to_contain_text("as they were before the cell, and the GPU stayed usable")
    expect(report.locator(".cg-stack")).to_contain_text("Cell In[2], line 3")
    button(report, "Next ›").click()
    expect(report).to_contain_text("bad value 2 of 2: 10, at [1, 0]")
    assert lab.value("done") == "[]"

    report.get_by_label("Replay mode").select_option("and trace the bad value")
    button(report, "Replay").click()
    expect(lab.output(1).locator(".cg-verdict")).to_have_text("Replay with a trace: reproduced")
    expect(lab.output(1).locator(".cg-trace")).to_be_visible()
    lab.wait_for_idle()
    assert lab.value("done") == "[]"

    lab.run(1)
    button(report, "Keep the work so far").dblclick()
    expect(report).to_contain_text("Kept the work that cell [3] did")
    expect(report).not_to_contain_text("is held")
    expect(button(report, "Keep the work so far")).to_be_disabled()
    assert lab.value("done") == "[0]"

    lab.run(2, 1)
    expect(lab.output(1).locator(".cg-report")).to_have_count(0)
    expect(lab.replay_button(1)).to_have_count(0)
    assert lab.value("done, table.weight.device.type") == "([0, 0, 1], 'cuda')"


def test_a_plain_cell_kills_the_context_and_the_work_is_recovered(lab, gpu_kernel):
    notes = "%cudaguard off\nnotes = {'best': [0.25]}\nbest = notes['best']"
    lab.open([MODEL, notes, LOOP], kernel=gpu_kernel)
    lab.run(0, 1, 2)
    output = lab.output(2)
    expect(output.locator(".cg-notice")).to_contain_text("table")
    expect(button(output, "Recover and restart")).to_be_enabled()

    button(output, "Find the cause").click()
    expect(button(output, "Replay them")).to_be_visible()
    expect(output).to_contain_text("import torch")
    expect(output.locator(".cg-report")).to_have_count(0)
    lab.reload()  # The question is an output, so the kernel is not left waiting for its answer.
    lab.set_source(2, "for step in (")
    button(output, "Replay them").click()
    report = output.locator(".cg-live")
    expect(report).to_contain_text("with step = 1")
    expect(report.locator(".cg-facts")).to_contain_text("5 … 10")
    lab.wait_for_idle()

    process = lab.value("__import__('os').getpid()")
    button(output, "Recover and restart").click()
    expect(lab.dialog).to_contain_text("table")
    button(lab.dialog, "Cancel").click()
    assert lab.value("__import__('os').getpid()") == process

    button(output, "Recover and restart").click()
    button(lab.dialog, "Restart and restore").click()
    expect(output).to_contain_text("Restored")
    assert lab.value("__import__('os').getpid()") != process
    assert lab.value("best is notes['best'], best, done") == "(True, [0.25], [0])"
    assert lab.value("table") == "NameError"
    assert lab.value("torch.ones(2, device='cuda').sum().item()") == "2.0"
    expect(button(output, "Recover and restart")).to_be_disabled()


def test_a_save_that_fails_never_restarts_the_kernel(lab):
    refuse = """
        def cudaguard(line):
            raise OSError("No space left on device")
        get_ipython().register_magic_function(cudaguard)
        precious = 1
    """
    lab.open([refuse])
    lab.run(0)
    lab.page.evaluate("() => { window.jupyterapp.commands.execute('ipycudaguard:recover'); }")
    expect(lab.dialog).to_contain_text("No space left on device")
    expect(button(lab.dialog, "Restart and restore")).to_have_count(0)
    button(lab.dialog, "Ok").click()
    assert lab.value("precious") == "1"


def test_cancelling_a_recovery_leaves_the_earlier_file(lab):
    lab.open(["precious = 1\n%cudaguard recover\ndel precious", "%cudaguard restore"])
    lab.run(0)
    lab.page.evaluate("() => { window.jupyterapp.commands.execute('ipycudaguard:recover'); }")
    expect(lab.dialog).to_contain_text("-1.recovery")
    button(lab.dialog, "Cancel").click()
    lab.run(1)
    assert lab.value("precious") == "1"
    process = lab.value("__import__('os').getpid()")
    lab.page.evaluate("() => { window.jupyterapp.commands.execute('ipycudaguard:recover'); }")
    expect(lab.cell(1).locator(".cg-pending")).to_have_count(1)
    button(lab.dialog, "Restart and restore").click()
    expect(lab.cell(1).locator(".cg-pending")).to_have_count(0)
    assert lab.value(f"precious, __import__('os').getpid() == {process}") == "(1, False)"


def test_the_scan_button_names_the_rows(lab, gpu_kernel):
    lab.open([f"device = 'cuda'{test_scan.SETUP}", test_scan.CELL], gpu_kernel)
    lab.run(0, 1)
    report = lab.output(1).locator(".cg-live")
    button(report, "Scan the dataset").click()
    expect(report).to_contain_text("2 of 50 rows of train are bad")
    expect(report).to_contain_text("Scan is off: Every row has been read.")
    report.get_by_role("tab", name="Dataset").click()
    expect(report.get_by_role("cell", name="<i>30.txt", exact=True)).to_be_visible()


def test_the_free_button_gives_the_memory_back(lab, gpu_kernel):
    cell = """import torch
def step():
    held = torch.empty(10**8, dtype=torch.uint8, device="cuda")
    torch.empty(10**12, device="cuda")
step()"""
    lab.open([cell], gpu_kernel)
    lab.run(0)
    report = lab.output(0).locator(".cg-live")
    expect(report.get_by_role("cell", name="held, in step")).to_be_visible()
    button(report, "Free what no variable holds").click()
    expect(report).to_contain_text("MB of the GPU's memory came back")
    assert lab.value("torch.cuda.memory_allocated()") == "0"

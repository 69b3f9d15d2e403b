"""The kernel's modules against those of one worker after another, all in this process."""

import calendar

from ipycudaguard.state.modules.comparison import ModuleComparison
from ipycudaguard.state.modules.patcher import ModulePatcher
from ipycudaguard.state.modules.watcher import ModuleWatcher


def with_snapshot(watcher, monkeypatch, **members):
    for name, value in members.items():
        monkeypatch.setattr(calendar, name, value)
    watcher.modules()
    watcher.update(["calendar"])


def test_a_summary_is_sent_again_only_by_a_worker_whose_module_is_another(monkeypatch):
    kernel, received, sent = ModuleWatcher(), {}, []
    with_snapshot(kernel, monkeypatch, EPOCH=1, MONDAY=1)

    def patches_for(**members):
        worker = ModulePatcher()
        with_snapshot(worker.watcher, monkeypatch, **members)

        def ask(question):
            answer = worker.compare(question)
            sent.append(bool(answer["calendar"][1]))
            return lambda: answer

        comparison = ModuleComparison(kernel, ask, received)
        comparison.compare_libraries()()
        return [edit.name for edit in comparison.library_patches(set())]

    assert patches_for(EPOCH=2, MONDAY=1) == patches_for(EPOCH=2, MONDAY=1) == ["calendar.EPOCH"]
    assert patches_for(EPOCH=1, MONDAY=2) == ["calendar.MONDAY"]
    assert patches_for(EPOCH=1, MONDAY=1) == []
    assert sent == [True, False, True, False]

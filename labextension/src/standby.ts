/** Tells the kernel that the notebook has a guarded cell, so that its worker is ready in time. */

import type { NotebookPanel } from '@jupyterlab/notebook';

import { expectGuard, isPython, KernelSession } from './kernel';

const GUARDED = /^\s*%%cudaguard(?![^\n]*--inline)(?!\S)/;
const PAUSE_MS = 500;

export function announceGuardedCells(panel: NotebookPanel): void {
  const session = new KernelSession(panel);
  let told: string | null = null;
  let timer = 0;

  const look = () => {
    timer = 0;
    if (panel.isDisposed || !session.id || session.id === told || !isPython(panel)) {
      return;
    }
    const cells = Array.from(panel.model?.cells ?? []);
    if (cells.some(cell => cell.type === 'code' && GUARDED.test(cell.sharedModel.getSource()))) {
      told = session.id;
      expectGuard(panel);
    }
  };
  const lookSoon = () => {
    timer ||= window.setTimeout(look, PAUSE_MS);
  };
  session.listeners.add(lookSoon);
  panel.content.modelContentChanged.connect(lookSoon);
}

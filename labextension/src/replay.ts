/** Rerun a cell under the guard. The request's metadata asks for it, so the source is untouched. */

import { CodeCell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';

import { isReady } from './kernel';

export const MODES = {
  plain: 'Replay Cell under the Guard',
  trace: 'Replay Cell and Trace the Bad Value',
  cpu: 'Replay Cell on the CPU',
  sanitizer: 'Replay Cell under a Sanitizer',
};
export type Mode = keyof typeof MODES;

/** Cells whose replay waits for a busy kernel. A second press must not run them twice. */
const waiting = new WeakSet<CodeCell>();

export function hasFailed(cell: CodeCell): boolean {
  const { outputs } = cell.model;
  for (let index = outputs.length - 1; index >= 0; index--) {
    if (outputs.get(index).type === 'error') {
      return true;
    }
  }
  return false;
}

export async function replay(panel: NotebookPanel, cell: CodeCell, mode: Mode): Promise<void> {
  if (waiting.has(cell)) {
    return;
  }
  waiting.add(cell);
  const ready = await isReady(panel).finally(() => waiting.delete(cell));
  if (!ready || cell.isDisposed) {
    return;
  }
  const metadata = {
    ipycudaguard: { replay: mode, yes: false },
    recordTiming: panel.content.notebookConfig.recordTiming,
  };
  try {
    await CodeCell.execute(cell, panel.sessionContext, metadata);
  } catch (error) {
    // A restart, or a new run of the cell, cancels the request.
    if (!(error instanceof Error && error.message.startsWith('Canceled'))) {
      throw error;
    }
  }
}

/** Removes the output that a progress line leaves, which no message from a kernel can do. */

import { CodeCell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

import { factsOf, type Output } from './outputs';

function isSpent(output: Output): boolean {
  return Boolean(factsOf(output).progress) && Object.keys(output.data ?? {}).length === 0;
}

export function removeSpentProgress(panel: NotebookPanel): void {
  const requests = new Set<string>();
  const sweep = () => {
    for (const { model } of panel.content.widgets.filter(cell => cell instanceof CodeCell)) {
      const outputs = model.outputs.toJSON();
      if (outputs.some(isSpent)) {
        model.outputs.fromJSON(outputs.filter(output => !isSpent(output)));
      }
    }
  };
  panel.sessionContext.iopubMessage.connect((_, message) => {
    const request = message.parent_header.msg_id;
    if (KernelMessage.isUpdateDisplayDataMsg(message) && factsOf(message.content).progress) {
      requests.add(request);
    } else if (KernelMessage.isStatusMsg(message) && requests.delete(request)) {
      // Until the cell has ended, JupyterLab finds its other displays by their positions.
      window.setTimeout(sweep);
    }
  });
}

/** The buttons under an output that says the kernel's GPU context is dead. */

import { CodeCell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { button, saying, statusLine } from './controls';
import { recover } from './recover';
import { replay } from './replay';

const OFFERS = {
  'replay-history': {
    label: 'Find the cause',
    title: "Replay this kernel's history in an empty worker. You see the list of cells first.",
    waiting: 'Waiting for the kernel…',
    act: (panel: NotebookPanel, cell: CodeCell) => replay(panel, cell, 'plain'),
  },
  recover: {
    label: 'Recover and restart',
    title: 'Save the variables that survive, restart the kernel and restore them. It asks first.',
    waiting: 'Recovering…',
    act: recover,
  },
};

export class Offers extends Widget {
  private readonly status = statusLine();

  constructor(
    private readonly panel: NotebookPanel,
    names: string[],
  ) {
    super();
    this.addClass('cg-offers');
    for (const [name, { label, title, waiting, act }] of Object.entries(OFFERS)) {
      if (names.includes(name)) {
        const press = () => {
          const cell = this.findCell();
          if (cell) {
            saying(this.status, waiting, act(panel, cell));
          } else {
            this.status.textContent = 'Use this button in the notebook itself.';
          }
        };
        this.node.append(button(label, title, press));
      }
    }
    this.node.append(this.status);
  }

  /** An offer is good only for the kernel that made it. */
  set open(open: boolean) {
    this.node.querySelectorAll('button').forEach(node => (node.disabled = !open));
    this.status.textContent = open ? '' : 'The kernel that made this offer is gone.';
  }

  private findCell(): CodeCell | null {
    const cell = this.panel.content.widgets.find(({ node }) => node.contains(this.node));
    return cell instanceof CodeCell ? cell : null;
  }
}

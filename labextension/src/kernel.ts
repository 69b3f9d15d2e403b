/** What the extension needs to know about a notebook's kernel. */

import { showErrorMessage } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';

const SHELL = "__import__('IPython').get_ipython()";
const LOAD = `${SHELL}.find_cell_magic('cudaguard') or ${SHELL}.extension_manager.load_extension('ipycudaguard')`;

export function isPython(panel: NotebookPanel): boolean {
  const metadata = panel.model?.metadata;
  const language = metadata?.kernelspec?.language ?? metadata?.language_info?.name;
  return typeof language !== 'string' || language === '' || /^i?python/i.test(language);
}

/**
 * Whether the kernel can take a request of ours; if not, the user has been told why.
 *
 * A kernel without the package would ignore a replay's metadata and rerun the cell unguarded.
 */
export async function isReady(panel: NotebookPanel): Promise<boolean> {
  const problem = await findProblem(panel);
  if (problem) {
    void showErrorMessage('Nothing was run', problem);
  }
  return !problem;
}

async function findProblem({ sessionContext }: NotebookPanel): Promise<string | null> {
  const kernel = sessionContext.session?.kernel;
  if (!kernel || kernel.status === 'dead') {
    return 'This notebook has no running kernel. Start one, and run the cells that this one needs.';
  }
  if (sessionContext.pendingInput) {
    return 'A cell is waiting for input. Answer it or interrupt the kernel, then try again.';
  }
  const request = {
    code: '',
    silent: true,
    store_history: false,
    stop_on_error: false,
    user_expressions: { load: LOAD },
  };
  const reply = await kernel.requestExecute(request).done.catch(() => null);
  if (reply?.content.status !== 'ok') {
    return 'The kernel restarted, or a cell that was running ahead of this request failed.';
  }
  const load = reply.content.user_expressions.load as Record<string, string> | undefined;
  if (load?.status === 'ok') {
    return null;
  }
  const name = sessionContext.kernelDisplayName;
  if (!load || load.evalue === "No module named 'ipycudaguard'") {
    return `The kernel "${name}" does not have ipycudaguard. Install it in that kernel's environment, then try again; no restart is needed.`;
  }
  return `The kernel "${name}" could not load ipycudaguard. ${load.ename}: ${load.evalue}`;
}

/** Follows the id with which the kernel's process signs its messages. A restart changes it. */
export class KernelSession {
  id: string | null = null;
  readonly listeners = new Set<() => void>();

  constructor({ sessionContext }: NotebookPanel) {
    sessionContext.iopubMessage.connect((_, { header }) => {
      if (header.msg_type === 'status') {
        this.set(header.session);
      }
    });
    sessionContext.kernelChanged.connect(() => this.set(null));
    sessionContext.statusChanged.connect((_, status) => {
      if (['restarting', 'autorestarting', 'dead'].includes(status)) {
        this.set(null);
      }
    });
  }

  private set(id: string | null): void {
    if (id !== this.id) {
      this.id = id;
      this.listeners.forEach(listener => listener());
    }
  }
}

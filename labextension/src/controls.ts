/** The buttons that the Replay bar and the offers share. */

export function button(label: string, title: string, press: () => void): HTMLButtonElement {
  const node = document.createElement('button');
  Object.assign(node, { type: 'button', textContent: label, title, onclick: press });
  return node;
}

export function statusLine(): HTMLElement {
  const node = document.createElement('span');
  node.setAttribute('role', 'status');
  return node;
}

/** Say `text` while `work` lasts, since a busy kernel may keep it waiting for long. */
export function saying(status: HTMLElement, text: string, work: Promise<void>): void {
  status.textContent = text;
  void work.finally(() => (status.textContent = ''));
}

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell


class Shell(ZMQInteractiveShell):
    def __init__(self, **options):
        super().__init__(**options)
        self.set_custom_exc((ImportError,), type(self)._advise)

    def _advise(self, kind, error, traceback, tb_offset=None):
        """Colab shows another exception in the place of a failed import's."""
        lines = self.InteractiveTB.structured_traceback(kind, error, traceback)
        shown = Exception(str(error))
        shown._render_traceback_ = lambda: [*lines, "Try !pip."]
        self.showtraceback((kind, shown, traceback))

    def run_cell_magic(self, name, line, cell):
        return super().run_cell_magic(name, line, cell or " " * bool(line))


class Kernel(IPythonKernel):
    shell_class = Shell

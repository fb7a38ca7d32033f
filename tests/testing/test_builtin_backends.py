from dispatcher.testing import KernelBackendConformance


class TestBuiltIn(KernelBackendConformance):
    """On the targets of the `target` fixture."""

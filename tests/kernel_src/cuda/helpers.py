from dispatcher import kernel, setup_dispatcher


def probe(source, target, signature="(n)->(n)", reference=lambda x: x, **options):
    """A dispatcher of the function `probe` in `source`, whose file is probe.cu."""

    def named(*inputs):
        return reference(*inputs)

    named.__name__, named.__wrapped__ = "probe", reference
    made = kernel(source, signature=signature, **{"threads": 128, "grid": 1} | options)(named)
    return setup_dispatcher(made.config, target)

from dataclasses import replace
from functools import cache

import pytest


@cache
def hasten_interpreter():
    """Triton's interpreter spends most of its time on four things that change no result."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    # It repeats every integer operation in 64 bits, for an assertion that it evaluates only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at every call of a device function. Once for each module in a launch is enough.
    run, patch_language, patched = interpreter.InterpretedFunction.run, interpreter._patch_lang, set()

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    interpreter.InterpretedFunction.run, interpreter._patch_lang = run_afresh, patch_once

    # It builds the same few types anew for every operation.
    block_type, numpy_type, blocks, dtypes = interpreter.tl.block_type, interpreter._get_np_dtype, {}, {}
    build = block_type.__init__

    def build_once(self, element, shape):
        key = element.name, *map(int, shape)
        if key not in blocks:
            build(self, element, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def look_up_once(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = numpy_type(kind)
        return dtypes[kind.name]

    block_type.__init__, interpreter._get_np_dtype = build_once, look_up_once

    # It gives a sum to numpy only if the addition is Triton's own, and folds ours an element at a time.
    from qwlab.kernels import route

    route._add = interpreter.tl.standard._sum_combine

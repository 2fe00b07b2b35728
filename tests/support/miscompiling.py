"""Plants a fault in the kernels of one template."""

from attrs import evolve

from clmlc.compiler import pipeline


def miscompile(monkeypatch, template):
    """Kernels of this template swap the operands' lanes, as a bad driver might."""
    generate = pipeline.generate

    def spoil(launch):
        wrapper = "#define bad(...) read_imagef (__VA_ARGS__).yxzw\n"
        return evolve(launch, source=wrapper + launch.source.replace("read_imagef(", "bad("))

    def spoilt(*arguments):
        plan = generate(*arguments)
        steps = [
            evolve(s, launches=tuple(map(spoil, s.launches)))
            if getattr(s, "template", "") == template
            else s
            for s in plan.steps
        ]
        return evolve(plan, steps=tuple(steps))

    monkeypatch.setattr(pipeline, "generate", spoilt)


def replacing_in_kernels(right, wrong, op=""):
    """A `generate` with other text in the kernels of that op, or in all."""
    generate = pipeline.generate

    def spoil(step):
        if step.backend != "opencl" or op not in ("", *step.ops):
            return step
        launches = (evolve(x, source=x.source.replace(right, wrong)) for x in step.launches)
        return evolve(step, launches=tuple(launches))

    def spoilt(*arguments):
        plan = generate(*arguments)
        return evolve(plan, steps=tuple(map(spoil, plan.steps)))

    return spoilt

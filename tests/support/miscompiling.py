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

"""How a plan stores its weights."""

from clmlc.plan import Plan, Role


def weight_bytes(plan: Plan) -> int:
    """Of all constants on the device, those of a library's regions too."""
    return plan.fixed_bytes(Role.CONSTANT) + sum(step.weight_bytes for step in plan.external_steps)

"""One run's shape and recipe, from defaults, then a plan, then the user's own values."""

from typing import Any

from rungwise.core.errors import InputError
from rungwise.core.plan import Plan
from rungwise.core.recipe import Recipe
from rungwise.core.shape import Shape
from rungwise.core.trial import DECAY_SHARE, WARMUP_SHARE, starting_lr


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def resolve_shape(plan: Plan | None, **values: Any) -> Shape:
    own = given(**values)
    if plan and plan.target.shape:
        return Shape.parse(dict(plan.target.shape) | own, "The model")
    if plan and not {"width", "depth"} <= own.keys():
        raise InputError(
            "The plan does not describe a model that the built-in trainer can build. Add --width "
            "and --depth, or plan from the config.json of a dense Llama-style model."
        )
    width, head_size = own.get("width", 64), own.get("head_size", 32)
    # The experts that a token visits are together as wide as the dense MLP.
    top_k = own.get("top_k", 2 if own.get("experts", 1) > 2 else 1)
    visited = max(1, top_k + own.get("shared_experts", 0))
    defaults = {
        "width": width,
        "depth": 4,
        "head_size": head_size,
        "kv_heads": max(1, width // head_size),
        "mlp_width": max(1, 3 * width // visited),
        "top_k": top_k,
    }
    return Shape.parse(defaults | own, "The model")


def resolve_recipe(
    plan: Plan | None,
    *,
    width: int,
    seq_len: int,
    schedule: dict[str, Any],
    parametrization: dict[str, Any],
    **values: Any,
) -> Recipe:
    """Warm-up and decay keep their share of the run when only its length is changed."""
    own = given(**values)
    if plan:
        base = plan.settings.model_dump()
    else:
        scaled = "completep" if "base_depth" in parametrization else "mup"
        kind = scaled if "base_width" in parametrization else "standard"
        base = {
            "lr": starting_lr(
                parametrization.get("base_width", width), own.get("optimizer", "adamw")
            ),
            "batch_tokens": 16 * seq_len,
            "steps": 200,
            "parametrization": {"kind": kind},
            "schedule": {
                "kind": "wsd",
                "warmup_steps": 200 * WARMUP_SHARE,
                "decay_steps": 200 * DECAY_SHARE,
            },
        }
    stretch = own.get("steps", base["steps"]) / base["steps"]
    phases = {
        key: round(base["schedule"][key] * stretch) for key in ("warmup_steps", "decay_steps")
    }
    if schedule.get("kind", base["schedule"]["kind"]) != "wsd":
        phases["decay_steps"] = 0
    own["schedule"] = base["schedule"] | phases | schedule
    own["parametrization"] = base["parametrization"] | parametrization
    return Recipe.parse(base | own, "The recipe")

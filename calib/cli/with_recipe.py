"""Gives every command `--recipe`, whatever its other parameters."""

from collections.abc import Callable, Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from calib.errors import CalibError

_HELP = "Read arguments and flags from this TOML file. The command line overrides it."


class CommandWithRecipe(TyperCommand):
    """The application's `obj` is a function that loads all the commands, whose keys a recipe may mix."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(
            TyperOption(param_decls=["--recipe"], metavar="FILE.toml", help=_HELP, expose_value=False)
        )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not any(each.startswith("--recipe") for each in args):
            return super().parse_args(ctx, args)
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        parsed = self.make_parser(ctx).parse_args(list(args))[0]
        # Click marks what was not typed with None, an empty tuple or a sentinel, by version.
        typed: dict[str, Any] = {
            key: each for key, each in parsed.items() if isinstance(each, str | list | tuple | bool) and each
        }
        if "help" in typed or "recipe" not in typed:
            return super().parse_args(ctx, args)
        from calib.cli.recipe import read_recipe

        commands: Callable[[], Mapping[str, Any]] = ctx.obj
        names = [each.name for each in arguments]
        flags = {key: value for key, value in typed.items() if key not in names}
        ctx.default_map = given = read_recipe(typed["recipe"], ctx.info_name, commands(), flags, ctx)
        ctx.meta["recipe"] = lambda name: read_recipe(typed["recipe"], name, commands(), {}, ctx)
        if names and names[0] not in {*typed, *given}:  # Without a model, `run` would calibrate the demo.
            raise CalibError(f"{typed['recipe']} has no '{names[0]}'. Add it, or type it after the command.")

        from_recipe = _left_to_the_recipe(arguments, typed, given)
        self.params = [each for each in self.params if each not in from_recipe]
        rest = super().parse_args(ctx, args)
        for each in from_recipe:
            each.handle_parse_result(ctx, {}, [])
        return rest


def _left_to_the_recipe(
    arguments: list[Any], typed: Mapping[str, Any], given: Mapping[str, Any]
) -> list[Any]:
    """The positional arguments that come from the recipe, so that the typed ones fill the remaining places."""
    has_model = "model" in given and any(each.name == "model" for each in arguments)
    skip = int(has_model and not typed.get("model", "").lower().endswith(".onnx"))
    untyped = arguments[skip + sum(each.name in typed for each in arguments) :]
    if any((each.required or each.nargs == -1) and each.name not in given for each in untyped):
        return [each for each in arguments if each.name in given]
    return arguments[:skip]

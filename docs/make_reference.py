"""Print the API reference from the docstrings: python docs/make_reference.py > docs/reference.md"""

import inspect
import re

import keras_bayesreg as kbr

NAMESPACES = (
    "regularizers",
    "losses",
    "layers",
    "penalties",
    "models",
    "callbacks",
    "compression",
    "datasets",
    "plot",
)


def format_signature(item):
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    bare = [p.replace(annotation=p.empty) for name, p in parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def convert_to_markdown(docstring):
    """Turn a docstring's lists and examples into Markdown. Formulas are already indented."""
    parts = []
    for part in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = part.partition("\n")
        body = re.sub(r"(?m)^    ", "", body)
        if title == "Example:":
            part = f"```pycon\n{body}\n```"
        elif title == "Returns:":
            part = f"Returns: {body}"
        elif title in ("Args:", "Attributes:", "Raises:"):
            part = f"{title}\n\n" + re.sub(r"(?m)^([\w*]+):", r"- `\1`:", body)
        parts.append(part)
    return "\n\n".join(parts)


def print_entry(name, item):
    print(
        f"\n### {name}\n\n```python\n{name}{format_signature(item)}\n```\n\n{convert_to_markdown(item.__doc__)}"
    )
    documents_members = inspect.isclass(item) and (
        item is kbr.layers.Transform or not issubclass(item, kbr.layers.Transform)
    )
    for member, value in vars(item).items() if documents_members else ():
        value = getattr(value, "__func__", value)
        if (
            not member.startswith("_")
            and (inspect.isfunction(value) or isinstance(value, property))
            and value.__doc__
        ):
            call = (
                "" if isinstance(value, property) else format_signature(value).replace("cls, ", "")
            )
            print(f"\n**`.{member}{call}`** {convert_to_markdown(value.__doc__)}")


def main():
    print(
        "# API reference\n\nGenerated from the docstrings by `make_reference.py`. `kbr` is `keras_bayesreg`."
    )
    documented = []
    for prefix, module in (
        ("kbr", kbr),
        *((f"kbr.{name}", getattr(kbr, name)) for name in NAMESPACES),
    ):
        print(f"\n## {prefix}\n\n{convert_to_markdown(module.__doc__)}")
        for name in module.__all__:
            item = getattr(module, name)
            if not inspect.ismodule(item) and item not in documented:
                documented.append(item)
                print_entry(f"{prefix}.{name}", item)
    print(
        f"\n## Arguments that spatial transforms share\n\n{convert_to_markdown(kbr.layers.builtin.SpatialTransform.__doc__)}\n\n{convert_to_markdown(kbr.layers.builtin.FilledTransform.__doc__)}"
    )
    print(
        f"\n## What Posterior.predict returns\n\n{convert_to_markdown(kbr.posterior.Prediction.__doc__)}"
    )


if __name__ == "__main__":
    main()

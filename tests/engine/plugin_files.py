"""Small plugins, as a module's text and as wheels."""

import zipfile

HEADER = "from graphmill.engine import *\nx, y = variables('x y')\n"


def plugin_text(body, before=""):
    """A module whose `register_passes` has this one line."""
    return f"{HEADER}{before}\n@hookimpl\ndef register_passes(registry):\n    {body}\n"


def saying(word, name="say"):
    """A plugin whose pass leaves `word` as a warning."""
    return plugin_text(f"registry.analysis({name!r}, lambda ctx: ctx.warn({word!r}))")


def package_files(name, text, version="1.0"):
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}/__init__.py": text,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/entry_points.txt": f"[graphmill]\n{name} = {name}\n",
    }


def install(site, name, text, version="1.0"):
    for file, content in package_files(name, text, version).items():
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).write_text(content)


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path

"""The manual's pages, their code blocks, and the files that those may assume.

`sh`, `console` and `python` blocks are run. One opened with `title="NAME"` is saved under that name
instead, and one opened with `no-run` is only parsed. In a guide, `exits=1` expects the last command
to fail, and `until="TEXT"` leaves a server running once it has printed that.
"""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
GUIDES = [page for page, path in PAGES.items() if path.parent.name == "guides"]
_FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    text: str
    title: str | None
    no_run: bool
    status: int
    until: str | None

    @property
    def is_shell(self):
        return self.language in ("sh", "bash", "console")

    @property
    def runs(self):
        return (self.is_shell or self.language == "python") and not (self.no_run or self.title)

    @property
    def script(self):
        return "\n".join(line for line, _ in self.steps())

    def steps(self):
        """Each command line, with the lines that the page shows as its output."""
        steps = []
        for line in self.text.replace("\\\n", " ").splitlines():
            if self.language != "console" or line.startswith("$ "):
                steps.append((line.removeprefix("$ "), []))
            else:
                steps[-1][1].append(line)
        return steps

    def commands(self):
        """The words of each simple command."""
        for line in self.script.splitlines():
            lexer, words = shlex.shlex(line, posix=True, punctuation_chars=True), []
            lexer.whitespace_split = True
            for word in (*lexer, ";"):
                if word.strip(lexer.punctuation_chars):
                    words.append(word)
                elif words:
                    yield words
                    words = []


def text_of(page):
    return PAGES[page].read_text("utf-8")


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def blocks_of(page):
    text, blocks = text_of(page), []
    for found in _FENCE.finditer(text):
        _, language, marks, body = found.groups()
        marked = dict(mark.partition("=")[::2] for mark in shlex.split(marks))
        line = text.count("\n", 0, found.start()) + 1
        where = f"{PAGES[page].name}:{line}"
        about = marked.get("title"), "no-run" in marked, int(marked.get("exits", 0))
        blocks.append(Block(where, language, dedent(body), *about, marked.get("until")))
    return blocks


def quoted_words(text):
    """What stands in backticks, whole and as words: `limits.time` also gives `time`."""
    spans = re.findall(r"`([^`]+)`", text)
    return {*spans, *re.findall(r"[\w-]+", " ".join(spans))}


def furnish(folder):
    """model.onnx with inputs.npz and samples/, two copies in models/ with job.yaml, buffers.csv."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[batch, 16] x) => (float[batch, 16] y) {
            product = MatMul(x, w1)
            same = Identity(product)
            sum = Add(same, bias)
            hidden = Relu(sum)
            y = MatMul(hidden, w2)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"w1": (16, 64), "bias": (64,), "w2": (64, 16)}.items():
        weight = rng.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=rng.normal(size=(4, 16)).astype(np.float32))
    (folder / "samples").mkdir()
    reference = ReferenceEvaluator(model)
    for number, x in enumerate(rng.normal(size=(64, 1, 16)).astype(np.float32)):
        (y,) = reference.run(None, {"x": x})
        np.savez(folder / f"samples/{number}.npz", x=x, price=y + rng.normal(0, 0.2, y.shape))
    (folder / "models").mkdir()
    for name in ("a.onnx", "b.onnx"):
        shutil.copy(folder / "model.onnx", folder / "models" / name)
    (folder / "job.yaml").write_text("sources: models\noutput: optimized\n")
    (folder / "buffers.csv").write_text("id,lower,upper,size\na,0,3,4\nb,2,9,8\nc,4,6,4\n")


def prose_words(page):
    """The words outside code blocks, tables and comments. A link counts by its text."""
    text = re.sub(r"<!--.*?-->|\]\([^)]*\)", "", prose_of(page), flags=re.DOTALL)
    lines = [line for line in text.splitlines() if not line.startswith("|")]
    return [word for word in " ".join(lines).split() if re.search(r"\w", word)]

"""The manual's pages, their code blocks, and the files that those may assume.

`sh`, `console` and `python` blocks are run. One opened with `title="NAME"` is saved under that name
instead, and one opened with `no-run` is only parsed.
"""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import numpy as np
import onnx

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
_FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    text: str
    title: str | None
    no_run: bool

    @property
    def is_shell(self):
        return self.language in ("sh", "bash", "console")

    @property
    def runs(self):
        return (self.is_shell or self.language == "python") and not (self.no_run or self.title)

    @property
    def script(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        return "\n".join(lines)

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
        title = re.search(r'title="(.+?)"', marks)
        line = text.count("\n", 0, found.start()) + 1
        where = f"{PAGES[page].name}:{line}"
        blocks.append(Block(where, language, dedent(body), title and title[1], "no-run" in marks))
    return blocks


def quoted_words(text):
    """What stands in backticks, whole and as words: `limits.time` also gives `time`."""
    spans = re.findall(r"`([^`]+)`", text)
    return {*spans, *re.findall(r"[\w-]+", " ".join(spans))}


def furnish(folder):
    """model.onnx, inputs.npz for it, two copies in models/, job.yaml for those, buffers.csv."""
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
    (folder / "models").mkdir()
    for name in ("a.onnx", "b.onnx"):
        shutil.copy(folder / "model.onnx", folder / "models" / name)
    (folder / "job.yaml").write_text("sources: models\noutput: optimized\n")
    (folder / "buffers.csv").write_text("id,lower,upper,size\na,0,3,4\nb,2,9,8\nc,4,6,4\n")

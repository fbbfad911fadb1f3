"""Optimize real models from the files that users have, and judge them as their users run them.

    python tests/benchmarks/raw_samples.py DATA FOLDER [CASE ...]

Run it in an environment of its own, with optimum-onnx[onnxruntime], sacrebleu, sentencepiece,
jiwer, soundfile, pillow and skl2onnx. `graphmill` and `espeak-ng` must be on PATH. Exports and
results are kept in FOLDER. DATA holds what is not part of the project:

    stsb-dev.csv      two sentences and their similarity in each row
    stsb-de-dev.csv   the same rows in German
    images/N.jpg      a picture of the ImageNet class N

Graphmill sees 64 requests and no label. The score is taken on other requests.
"""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

os.environ |= dict.fromkeys(
    ["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"], "1"
)

import numpy as np
import onnxruntime
import transformers
from optimum import onnxruntime as optimum
from optimum.exporters.onnx import main_export

DATA, FOLDER = map(Path, sys.argv[1:3])
ROUNDS = 3
ONE_THREAD = onnxruntime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1


def rows(name="stsb-dev.csv"):
    with (DATA / name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def sentences(name="stsb-dev.csv"):
    """The sentences for Graphmill, and those for the test."""
    texts = [row[0] for row in rows(name)]
    return texts[1::20][:64], texts[::10]


def exported(case, repo, task, without=()):
    if not (folder := FOLDER / case / "source").exists():
        main_export(repo, folder, task=task, do_validation=False)
        for name in without:
            (folder / name).unlink()
    return folder


def optimize(case, source, *flags):
    if not (result := FOLDER / case / "result").exists():
        flags = ["--goal", "latency", "--executor", "local", "--workers", "1", *flags]
        subprocess.run(["graphmill", "optimize", source, "-o", result, *flags], check=True)
    return result


def load(kind, folder):
    return kind.from_pretrained(folder, session_options=ONE_THREAD, use_io_binding=False)


def compare(case, source, result, server, requests, score):
    """`server(folder)` gives a function of a request. `score` also gets the source's answers."""
    sides, answers, seconds = [server(source), server(result)], ([], []), np.zeros((ROUNDS, 2))
    for number, request in enumerate(requests):
        for side, serve in enumerate(sides):
            start = time.process_time()
            answers[side].append(serve(request))
            seconds[number % ROUNDS, side] += time.process_time() - start
    before, after = (score(own, answers[0]) for own in answers)
    speeds = np.sort(seconds[:, 0] / seconds[:, 1])
    sizes = [sum(f.stat().st_size for f in side.rglob("*.onnx*")) for side in (source, result)]
    print(
        f"{case}: score {before:.4f} -> {after:.4f}, speed {np.median(speeds):.2f} "
        f"({speeds[0]:.2f} to {speeds[-1]:.2f}), bytes {sizes[1] / sizes[0]:.2f}",
        flush=True,
    )


def translator(folder):
    model = load(optimum.ORTModelForSeq2SeqLM, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def translate(text):
        request = tokenizer(f"translate English to German: {text}", return_tensors="pt")
        tokens = model.generate(**request, max_new_tokens=64, num_beams=1)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    return translate


def compare_translations(case, source, result):
    from sacrebleu import corpus_chrf

    def chrf(answers, _):
        return corpus_chrf(answers, [sentences("stsb-de-dev.csv")[1]]).score

    compare(case, source, result, translator, sentences()[1], chrf)


def translation(case, without=("decoder_model.onnx", "decoder_with_past_model.onnx")):
    source = exported(case, "google-t5/t5-small", "text2text-generation-with-past", without)
    lines = (f"translate English to German: {text}\n" for text in sentences()[0])
    (source / "samples.txt").write_text("".join(lines), "utf-8")
    compare_translations(case, source, optimize(case, source))


def split_decoder(case):
    translation(case, without=["decoder_model_merged.onnx"])


def recorded(case):
    without = ("decoder_model.onnx", "decoder_with_past_model.onnx")
    source = exported(case, "google-t5/t5-small", "text2text-generation-with-past", without)
    if not (samples := FOLDER / case / "samples").exists():
        service = [sys.executable, __file__, DATA, FOLDER, "--serve", source]
        subprocess.run(["graphmill", "record", "-o", samples, "--", *service], check=True)
    compare_translations(case, source, optimize(case, source, "--samples", samples))


def speech(case):
    """The score is one minus the word error rate, on synthetic speech."""
    import jiwer
    import soundfile
    from scipy.signal import resample_poly

    without = ("decoder_model.onnx", "decoder_with_past_model.onnx")
    task = "automatic-speech-recognition-with-past"
    source = exported(case, "openai/whisper-tiny", task, without)
    samples, tests = sentences()
    for folder, texts in (source / "samples", samples), (FOLDER / case / "test", tests):
        folder.mkdir(exist_ok=True)
        for number, text in enumerate(texts):
            speak = ["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / f"{number:03}.wav"]
            subprocess.run(speak, input=text, text=True, check=True)
    processor = transformers.AutoProcessor.from_pretrained(source)

    def server(folder):
        model = load(optimum.ORTModelForSpeechSeq2Seq, folder)

        def transcribe(features):
            tokens = model.generate(features, max_new_tokens=64, language="en")
            return processor.decode(tokens[0], skip_special_tokens=True)

        return transcribe

    def features(path):
        sound, rate = soundfile.read(path)
        sound = resample_poly(sound, 16000, rate)
        return processor(sound, sampling_rate=16000, return_tensors="pt").input_features

    def word_accuracy(answers, _):
        plain = processor.tokenizer.basic_normalize
        return 1 - jiwer.wer([*map(plain, tests)], [*map(plain, answers)])

    requests = map(features, sorted((FOLDER / case / "test").iterdir()))
    compare(case, source, optimize(case, source), server, requests, word_accuracy)


def entities(case):
    """The score is the F1 of the entities, with the source's taken as right."""
    source = exported(case, "dslim/bert-base-NER", "token-classification")
    news = [row[0] for row in rows()][-760:]  # the headlines and articles, which name people
    (source / "samples.txt").write_text("\n".join(news[1::10][:64]), "utf-8")

    def server(folder):
        model = load(optimum.ORTModelForTokenClassification, folder)
        tagger = transformers.pipeline(
            "ner", model, tokenizer=str(source), aggregation_strategy="simple"
        )
        return lambda text: {(e["entity_group"], e["start"], e["end"]) for e in tagger(text)}

    def f1(answers, expected):
        shared = sum(len(a & b) for a, b in zip(answers, expected, strict=True))
        return 2 * shared / sum(map(len, answers + expected))

    compare(case, source, optimize(case, source), server, news[::2], f1)


def hub(case):
    """The score is the rank correlation with people's judgements of similarity."""
    from huggingface_hub import snapshot_download
    from scipy.stats import spearmanr

    repo, source = "Xenova/all-MiniLM-L6-v2", FOLDER / case / "source"
    snapshot_download(repo, local_dir=source, allow_patterns=["onnx/model.onnx", "*.json"])
    (samples := FOLDER / case / "samples.txt").write_text("\n".join(sentences()[0]), "utf-8")
    result = optimize(case, f"hf://{repo}/onnx/model.onnx", "--inputs", samples)
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(source), rows()[::2]

    def server(folder):
        session = onnxruntime.InferenceSession(next(folder.rglob("model.onnx")), ONE_THREAD)

        def similarity(feeds):
            a, b = (session.run(None, feeds)[0] * feeds["attention_mask"][..., None]).sum(1)
            return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

        return similarity

    def correlation(answers, _):
        return spearmanr(answers, [float(pair[2]) for pair in pairs]).statistic

    requests = (dict(tokenizer(pair[:2], padding=True, return_tensors="np")) for pair in pairs)
    compare(case, source, result, server, requests, correlation)


def pictures(case):
    from PIL import Image

    source = exported(case, "microsoft/resnet-50", "image-classification")
    paths = sorted((DATA / "images").iterdir())
    (source / "samples").mkdir(exist_ok=True)
    for path in (samples := paths[::5][:64]):
        shutil.copy(path, source / "samples")
    tests = [path for path in paths if path not in samples]
    processor = transformers.AutoImageProcessor.from_pretrained(source)

    def server(folder):
        session = onnxruntime.InferenceSession(folder / "model.onnx", ONE_THREAD)
        return lambda feeds: session.run(None, feeds)[0].argmax()

    def accuracy(answers, _):
        return np.mean(np.equal(answers, [int(path.stem) for path in tests]))

    requests = (dict(processor(Image.open(p).convert("RGB"), return_tensors="np")) for p in tests)
    compare(case, source, optimize(case, source), server, requests, accuracy)


def table(case):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    digits, source = load_digits(), FOLDER / case / "source"
    order = np.random.default_rng(0).permutation(len(digits.data))
    features, labels = digits.data[order].astype("f"), digits.target[order]
    network = make_pipeline(StandardScaler(), MLPClassifier((1024, 512), random_state=0))
    network.fit(features[:900], labels[:900])
    source.mkdir(parents=True, exist_ok=True)
    (source / "model.onnx").write_bytes(to_onnx(network, features[:1]).SerializeToString())
    header = ",".join(digits.feature_names)
    np.savetxt(source / "samples.csv", features[900:964], "%g", ",", header=header, comments="")

    def server(folder):
        session = onnxruntime.InferenceSession(folder / "model.onnx", ONE_THREAD)
        return lambda row: session.run(None, {"X": row[None]})[0][0]

    def accuracy(answers, _):
        return np.mean(np.equal(answers, labels[964:]))

    compare(case, source, optimize(case, source), server, features[964:], accuracy)


CASES = [table, hub, pictures, entities, speech, translation, split_decoder, recorded]

if __name__ == "__main__":
    if sys.argv[3:4] == ["--serve"]:  # the service that the case `recorded` records
        [*map(translator(Path(sys.argv[4])), sentences()[0])]
    for case in CASES:
        if case.__name__ in sys.argv[3:] or not sys.argv[3:]:
            case(case.__name__)

import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from graphmill.engine import ConfigError, Misfit
from tests.plugins.samples.files import read

PICTURES = {"image_processor_type": "ViTImageProcessor", "size": {"height": 2, "width": 4}}
SOUND = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
PICTURE, WAVE = "float[N, 3, 2, 4] image", "float[N, T] input_values"


def configure(folder, config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


def test_a_picture_is_turned_upright_and_normalized(tmp_path):
    configure(tmp_path, PICTURES)
    upright = Image.fromarray(np.array([[0, 0, 255, 255], [255, 0, 0, 0]], np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "side.png", exif=exif)
    upright.convert("RGBA").save(tmp_path / "clear.PNG")
    expected = np.broadcast_to([[-1, -1, 1, 1], [1, -1, -1, -1]], (1, 3, 2, 4))
    for name in ("side.png", "clear.PNG"):
        np.testing.assert_allclose(read(tmp_path / name, PICTURE)[0]["image"], expected)
    (request,) = read(tmp_path / "side.png", "float[N, 2, 4, 3] image")
    np.testing.assert_allclose(request["image"], expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("rate", "channels", "kind"), [(16000, 1, "PCM_16"), (44100, 2, "PCM_24")])
def test_sound_is_mixed_down_and_resampled(tmp_path, rate, channels, kind):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    configure(tmp_path, SOUND)
    soundfile.write(tmp_path / "s.wav", np.stack([tone(rate)] * channels, axis=1), rate, kind)
    (sound,) = read(tmp_path / "s.wav", WAVE)[0]["input_values"]
    np.testing.assert_allclose(sound[200:-200], tone(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "config", "inputs"), [("s.jpg", PICTURES, PICTURE), ("s.wav", SOUND, WAVE)]
)
def test_what_is_missing_or_damaged_is_named(tmp_path, name, config, inputs):
    (tmp_path / name).write_text("damaged")
    with pytest.raises(Misfit, match=f"the model has no input for {name}"):
        read(tmp_path / name, "int64[N, S] input_ids")
    with pytest.raises(Misfit, match=r"takes a preprocessor_config\.json"):
        read(tmp_path / name, inputs)
    configure(tmp_path, config)
    with pytest.raises(ConfigError, match=f"{name} cannot be read"):
        read(tmp_path / name, inputs)

"""Small folders of sound and motion."""

import numpy as np
import soundfile
import torch


def beep_at(second, seconds, rate=16000):
    """A few milliseconds at 1 kHz, in silence."""
    t = np.arange(round(seconds * rate)) / rate - second
    return 0.5 * np.exp(-((t / 0.004) ** 2)) * np.cos(2000 * np.pi * t)


def write_takes(folder, count=3, seconds=2, fps=25, channels=3):
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for take in range(count):
        soundfile.write(folder / f"take{take}.wav", rng.uniform(-0.1, 0.1, 16000 * seconds), 16000)
        np.save(folder / f"take{take}.npy", rng.random((fps * seconds, channels), np.float32))
    return folder


def write_scenes(folder):
    """In audio2photoreal's layout, with unequal lengths and its awkward cases."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(1, 10):
        scene, frames = f"{folder}/scene{number:02d}", 20 + number
        missing = {1: [2, 5], 3: range(frames)}.get(number, [])
        face = rng.normal(size=(frames, 256))
        face[list(missing)[:1]] = np.nan
        np.save(f"{scene}_face_expression.npy", face)
        np.save(f"{scene}_body_pose.npy", rng.normal(size=(frames, 104)))
        np.save(f"{scene}_missing_face_frames.npy", np.array(missing))
        soundfile.write(f"{scene}_audio.wav", rng.uniform(-0.1, 0.1, (1600 * frames, 2)), 48000)
    statistics = {
        "pose_mean": np.zeros(104),
        "pose_std": np.array([0.0] + [2.0] * 103),
        "code_mean": np.full(256, 0.25),
        "code_std": np.ones(256),
        "audio_mean": np.zeros(2, np.float32),
        "audio_std_flat": np.full(1, 0.014, np.float32),
    }
    torch.save(statistics, folder / "data_stats.pth")
    return folder


def tiny_wav2vec2(folder):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "conv_dim": [6] * 7}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **counts)).save_pretrained(
        folder
    )
    return folder


SKELETON = """HIERARCHY
ROOT Hips
{
  OFFSET 0 0 0
  CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
  JOINT Left arm
  {
    OFFSET 1 0 0
    CHANNELS 3 Zrotation Xrotation Yrotation
    End Site {
      OFFSET 0 1 0
    }
  }
}
"""


def as_bvh(folder, fps=25):
    """In place of each array of nine channels, as Windows would save it."""
    for file in folder.glob("*.npy"):
        rows = ["\t".join(map(repr, row)) for row in np.load(file).tolist()]
        head = f"{SKELETON}MOTION\nFrames: {len(rows)}\nFrame Time: {1 / fps:.4f}\n"
        file.with_suffix(".bvh").write_text(head + "\n".join(rows), newline="\r\n")
        file.unlink()
    return folder

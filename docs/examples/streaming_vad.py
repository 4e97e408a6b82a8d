"""Find speech in many live calls at once: `python streaming_vad.py silero_vad.onnx speech.wav`.

The model is in the `silero-vad` package, and the recording is a 16-bit PCM WAV file. Each call
is a stream that holds the model's recurrent state. The engine batches the calls' steps.
"""

import argparse
import asyncio
import wave

import numpy as np

import engine

SAMPLE_RATE = 16_000
FRAME_SIZE = 512
CONTEXT_SIZE = 64  # samples of the previous frame that the model also takes


def read_wav(path: str) -> np.ndarray:
    """Return the samples of `path` as mono float32, resampled to `SAMPLE_RATE`."""
    with wave.open(path) as file:
        if (bit_depth := 8 * file.getsampwidth()) != 16:
            raise SystemExit(f"{path}: expected 16-bit PCM samples, got {bit_depth}-bit")
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = pcm.reshape(-1, file.getnchannels()).mean(axis=1) / 2**15
        times = np.arange(0, len(samples), file.getframerate() / SAMPLE_RATE)
    return np.interp(times, np.arange(len(samples)), samples).astype(np.float32)


async def detect_speech(session: engine.Session, audio: np.ndarray) -> list[float]:
    """Return the times, in seconds, of the frames that contain speech."""
    times = []
    with session.open_stream() as stream:
        for start in range(CONTEXT_SIZE, len(audio) - FRAME_SIZE, FRAME_SIZE):
            frame = audio[None, start - CONTEXT_SIZE : start + FRAME_SIZE]
            result = await stream.run_graph_async("vad", {"input": frame, "sr": SAMPLE_RATE})
            if result["output"].item() > 0.5:
                times.append(start / SAMPLE_RATE)
    return times


async def main(model: str, wav_path: str, call_count: int) -> None:
    speech = read_wav(wav_path)
    state = engine.Variable(update="stateN", initial=np.zeros((2, 1, 128), np.float32))
    async with engine.Session() as session:
        await session.add_graph_async("vad", model, variables={"state": state})
        # The callers start to speak after one, two or three seconds.
        audio = [
            np.pad(speech, ((1 + index % 3) * SAMPLE_RATE, SAMPLE_RATE))
            for index in range(call_count)
        ]
        speech_times = await asyncio.gather(*(detect_speech(session, samples) for samples in audio))
    for index, times in enumerate(speech_times):
        span = f"speech from {times[0]:.1f} s to {times[-1]:.1f} s" if times else "no speech"
        print(f"call {index}: {span}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find speech in many live calls at once.")
    parser.add_argument("model", help="silero_vad.onnx")
    parser.add_argument("wav_path", help="a 16-bit PCM WAV file")
    parser.add_argument("--calls", type=int, default=12)
    options = parser.parse_args()
    asyncio.run(main(options.model, options.wav_path, options.calls))

"""New tokens a second in vLLM under each attention backend, for Llama-3-8B's shape with random weights."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from workloads import NEW_TOKENS, llama_3_8b, prompts

WORKLOADS = {"chat": (128, 64, 2048), "long": (4, 16000, 16000)}


def measure(folder: str, backend: str, repeats: int) -> dict[str, list[float]]:
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder,
        attention_backend=backend,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,  # or a repeat would skip its prompts
        max_num_seqs=128,
    )
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    rates: dict[str, list[float]] = {name: [] for name in WORKLOADS}
    for name, sizes in WORKLOADS.items():
        requests = [{"prompt_token_ids": prompt} for prompt in prompts(*sizes)]
        for _ in range(1 + repeats):
            start = time.perf_counter()
            results = engine.generate(requests, sampling, use_tqdm=False)
            seconds = time.perf_counter() - start
            rates[name].append(sum(len(result.outputs[0].token_ids) for result in results) / seconds)
    engine.llm_engine.engine_core.shutdown()
    return {name: found[1:] for name, found in rates.items()}  # the first warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["CUSTOM", "FLASH_ATTN", "TRITON_ATTN"])
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    args = parser.parse_args()

    lines = ["| backend | " + " | ".join(WORKLOADS) + " |"]
    with tempfile.TemporaryDirectory() as folder:
        llama_3_8b().save_pretrained(folder)
        for backend in args.backends:
            # An engine gives its memory back only when its process ends.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rates = process.submit(measure, folder, backend, args.repeats).result()
            cells = (f"{statistics.median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates.values())
            lines.append(f"| {backend} | {' | '.join(cells)} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

"""Generation with a Hugging Face model whose attention is kcli's.

    pip install transformers
    python examples/generate.py "What is the capital of France?" "Count to five." --check

Without a GPU the kernels run in Triton's interpreter, at many seconds a token.
"""

import argparse
import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from transformers import AutoModelForCausalLM, AutoTokenizer

from kcli.integrations.transformers import register

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?", "Count to five."])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--new-tokens", type=int, default=64 if device == "cuda" else 8, metavar="N")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--check", action="store_true", help="fail unless transformers gives the same tokens")
    args = parser.parse_args()
    if args.new_tokens < 1:
        parser.error(f"--new-tokens is {args.new_tokens}, but must be at least 1")

    register()
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=DTYPES[args.dtype], attn_implementation="kcli"
        ).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")

    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = 0  # any will do, since the mask hides it
    batch = {"padding": True, "return_tensors": "pt"}
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **batch)
    else:
        inputs = tokenizer(args.prompts, return_token_type_ids=False, **batch)
    if not inputs.attention_mask.any(1).all():
        parser.error("a prompt has no tokens")

    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": args.new_tokens}
    greedy.update(inputs.to(device))
    answers = model.generate(**greedy)[:, inputs.input_ids.shape[1] :]
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    if args.check:
        model.set_attn_implementation("eager")
        theirs = model.generate(**greedy)[:, inputs.input_ids.shape[1] :]
        if not torch.equal(answers, theirs):
            raise SystemExit(f"transformers gives other tokens: {tokenizer.batch_decode(theirs)!r}")
        print(f"All {answers.numel()} tokens equal transformers' own.")


if __name__ == "__main__":
    main()

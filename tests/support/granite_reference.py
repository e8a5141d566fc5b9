"""What transformers makes of a Granite model, in a process of its own to keep PyTorch apart.

python tests/support/granite_reference.py MODEL OUT.npz         records logits and greedy text
python tests/support/granite_reference.py FOLDER OUT.npz --new  first writes a tiny random model
"""

import sys

import numpy as np
import torch
from transformers import AutoTokenizer, GraniteMoeConfig, GraniteMoeForCausalLM

PROMPT = "In 1969, after a café au lait, Neil Armstrong"
NEW_TOKENS = 24


def write_tiny_model(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(["<|end|>", *alphabet])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    config = GraniteMoeConfig(
        vocab_size=257,
        hidden_size=24,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_local_experts=12,
        num_experts_per_tok=3,
        max_position_embeddings=128,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        attention_multiplier=0.3,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        logits_scaling=0.5,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = GraniteMoeForCausalLM(config)
    for parameter in model.parameters():
        # Large enough for every part of the model to show in the logits.
        parameter.data.normal_(1 if parameter.ndim == 1 else 0, 0.4)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json", pretty=False)


@torch.no_grad()
def record(name, out):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = GraniteMoeForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    ids = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    new = [i for i in ids[0, prompt.shape[1] :].tolist() if i != model.config.eos_token_id]
    np.savez_compressed(
        out,
        prompt=PROMPT,
        prompt_ids=prompt[0].numpy(),
        new_ids=new,
        text=tokenizer.decode(new, clean_up_tokenization_spaces=False),
        logits=model(ids).logits[0].numpy(),
    )


if __name__ == "__main__":
    if sys.argv[3:] == ["--new"]:
        write_tiny_model(sys.argv[1])
    record(*sys.argv[1:3])

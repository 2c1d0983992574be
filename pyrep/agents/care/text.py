"""Descriptions as vectors. `python -m pyrep.agents.care.text` makes those that ship with pyrep."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from pyrep.agents.care.config import DEFAULT_TEXT_MODEL
from pyrep.errors import InputError
from pyrep.extras import from_extra
from pyrep.run.typed_files import read_toml

DESCRIPTIONS = Path(__file__).with_name("descriptions.toml")
_VECTORS = Path(__file__).with_name("descriptions.safetensors")


def vectors_of(descriptions: Sequence[str], model: str) -> Tensor:
    """[N, E]. No model is loaded for the shipped descriptions under the default one."""
    known = safetensors.torch.load_file(_VECTORS) if model == DEFAULT_TEXT_MODEL else {}
    if missing := [text for text in descriptions if text not in known]:
        known |= dict(zip(missing, embed(missing, model), strict=True))
    return torch.stack([known[text] for text in descriptions])


@torch.no_grad()
def embed(descriptions: Sequence[str], model: str) -> Tensor:
    """The last layer's first token, or for a model that reads left to right, its last token."""
    transformers = from_extra("text", "transformers")
    source = str(Path(model).expanduser())
    with torch.random.fork_rng([]):  # RoBERTa's unused pooling layer is drawn at random
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            network = transformers.AutoModel.from_pretrained(source, trust_remote_code=False, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the text model {model!r}: {error}") from error
    network = (network.get_encoder() if network.config.is_encoder_decoder else network).float().eval()

    def read(text: str) -> Tensor:
        """One at a time, so that a vector does not depend on its neighbours' padding."""
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
        if tokens.shape[1] > tokenizer.model_max_length:
            raise InputError(f"{model} reads {tokenizer.model_max_length} tokens, and {text[:40]!r}... has more")
        return network(input_ids=tokens).last_hidden_state[0]

    first_is_blind = torch.allclose(read("the door")[0], read("the cup")[0])
    return torch.stack([read(text)[-1 if first_is_blind else 0] for text in descriptions])


if __name__ == "__main__":
    texts = list(read_toml(DESCRIPTIONS).values())
    made = dict(zip(texts, map(torch.clone, embed(texts, DEFAULT_TEXT_MODEL)), strict=True))
    safetensors.torch.save_file(made, _VECTORS, {"model": DEFAULT_TEXT_MODEL})

"""Each causal language model of `transformers` gives its greedy tokens, or is listed as refused."""

from pathlib import Path

import pytest
import tvm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from relax_blas import ModelError, TextGenerator
from relax_blas.generation.compiling import compile_model
from support import language_models as lm
from support.tiny_configs import tiny_model

# The first is longer than every window and chunk of a tiny config.
PROMPTS = [[5, 9, 200, 17, 33, 8, 120, 64, 77], [42, 7, 3]]
REFUSED = Path(__file__).with_name("refused_families.txt").read_text().split()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_greedy_tokens_or_a_refusal_by_name(tmp_path, family):
    try:
        model = tiny_model(family)
        model.generation_config.eos_token_id = lm.END
        expected = [lm.greedy(model, prompt, 6) for prompt in PROMPTS]
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"transformers cannot run its tiny config: {error!r}")
    arguments = model, lm.byte_tokenizer(), tmp_path, 32, tvm.target.Target("llvm")
    if family in REFUSED:
        with pytest.raises(ModelError, match=f"type {model.config.model_type} is not supported"):
            compile_model(*arguments)
    else:
        compile_model(*arguments)
        assert lm.by_prompt(TextGenerator(tmp_path).tokens(PROMPTS, 6), 2) == expected

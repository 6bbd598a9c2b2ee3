"""A loader that builds the model in its own way is checked like the default one, and works.

vLLM's ipc_cache, model_share, tensorizer and modelexpress loaders are of that kind.
"""

import pytest
import transformers

from graft.errors import GraftError
from tests.engines import engine
from tests.models import SHAPE
from tests.tree.unchanged import BEST_FIRST, run_unchanged

pytestmark = pytest.mark.emulated


def test_trees_run_on_a_hybrid_that_skipped_the_usual_loader(models):
    run_unchanged(models.lfm2, None, BEST_FIRST, 24, load_format="graft_own_way")


def test_what_trees_cannot_run_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=SHAPE["vocab_size"], hidden_size=64, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    options = {"skip_tokenizer_init": True, "load_format": "graft_own_way"}
    start = engine(str(tmp_path), settings=BEST_FIRST, **options)
    with pytest.raises(GraftError, match="ALiBi"), start:
        pass

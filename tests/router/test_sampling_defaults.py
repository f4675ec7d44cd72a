import json
import shutil

import pytest

from kvbaton import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.sampling_defaults import note_on_ignored_defaults, sampling_defaults
from tests.support.mesh import Mesh


def recommending(model, tmp_path, **values):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(values))
    return ModelFiles.open(str(folder))


def test_start_up_names_the_values_that_it_ignores(tiny, tmp_path):
    files = recommending(tiny(), tmp_path, temperature=0.6, top_p=1.0, top_k=20, min_p=None)
    assert "recommends temperature 0.6, top_k 20. Pass" in note_on_ignored_defaults(files, "none")
    assert sampling_defaults(files, "none") == Sampling()
    assert note_on_ignored_defaults(files, "auto") is None
    assert note_on_ignored_defaults(ModelFiles.open(str(tiny())), "none") is None


@pytest.mark.parametrize("values", [{"top_p": 2}, {"top_k": 1.5}, {"temperature": "low"}])
def test_a_wrong_value_is_refused_by_name(tiny, tmp_path, values):
    with pytest.raises(KvbatonError, match=f"generation_config.json: {next(iter(values))}"):
        sampling_defaults(recommending(tiny(), tmp_path, **values), "auto")


@pytest.mark.slow
def test_a_request_gets_the_models_defaults_unless_it_gives_its_own(tiny, tmp_path):
    files = recommending(tiny(), tmp_path, top_k=1, repetition_penalty=1.5)
    with Mesh(files.folder, "--generation-config", "auto", "--prefill", 0) as mesh:

        def tokens(**options):
            return (
                mesh.client.generate("Hi", max_tokens=30, ignore_eos=True, seed=1, **options)
                .choices[0]
                .token_ids
            )

        assert tokens() == tokens(temperature=0, repetition_penalty=1.5)
        assert tokens(top_k=-1) != tokens() != tokens(repetition_penalty=1)

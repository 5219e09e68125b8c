from huggingface_hub import ModelCard

from hf_qat.evaluation.scoring import Scores
from hf_qat.formats.manifest import Manifest
from hf_qat.grid.scheme import Scheme
from hf_qat.reporting.card import write_card
from hf_qat.reporting.table import Result


def test_users_text_stays_text_and_the_licence_carries_over(tmp_path):
    base = tmp_path / "[a](b) {{ 1 }}"
    base.mkdir()
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    manifest = Manifest("packed", {"layer": Scheme(4, 32)}, {}, {}, "float32", str(base))
    results = [Result("trained", 1_000_000, Scores(0.25, 20.0, 0.5))]
    write_card(tmp_path, manifest, results, "trained", "<b>.txt", {"run_name": "```"})

    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", None)
    assert not [raw for raw in ("<b>", "[a]", "{{", str(tmp_path)) if raw in card.content]
    assert '````json\n{\n  "run_name": "```"\n}\n````' in card.text
    assert "| trained |  1.0 MB |      20.00 | 0.2500 |          50.0% |" in card.text

"""Records of runs, plain and awkward."""

import math
from dataclasses import replace

from hf_qat.evaluation.scores import Scores
from hf_qat.reporting.run import Gate, Run, Sample
from hf_qat.reporting.table import Result, Table

MARKUP = "<img src=x onerror=\"document.title='ran'\"> {{ 7*7 }} {% raw %} [a](b) **c** | ``` &amp; k: v #"
TOKEN = "hf_" + "aB3" * 11
PRIVATE = ("/home/ada", "ada smith", "Users", TOKEN, "opensesame")


def plain(results=None, scored_on="test.txt", **changes):
    results = results or [
        Result("float", 400_000_000, Scores(0.0, 20.0, 1.0)),
        Result("round-to-nearest", 100_000_000, Scores(0.5, 33.0, 0.6)),
        Result("trained", 100_000_000, Scores(0.0625, 21.0, 0.875)),
    ]
    length = changes.get("window_length", 512)
    kinds = ("self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj")
    errors = {
        f"model.layers.{b}.{kind}": 0.1 + b * k / 1e3 for b in range(30) for k, kind in enumerate(kinds)
    }
    run = Run(
        source="org/model",
        objective="distill",
        tables=[Table(scored_on, f"16 windows of {length} tokens", f"digest of {length}", results)],
        kept="trained",
        window_length=512,
        gates=[Gate("max_perplexity", 22.0, 21.0, True), Gate("max_size", 90e6, 100e6, False)],
        log_history=[
            {"step": step, "loss": 1 / math.sqrt(step), "qat/snr_db": 20.0} for step in range(1, 900)
        ],
        layer_errors={**errors, "model.embed_tokens": 0.2},
        samples=[Sample("Once upon a time,", " there was a king", " there was a kite")],
        settings={"model_name_or_path": "org/model", "bits": 4, "overrides": {"down_proj": {"bits": 8}}},
        script="recipes/int4.py",
        exports=["model.gguf"],
    )
    return replace(run, **changes)


def awkward():
    """Markup in every text, and a token or a path wherever one could be."""
    return plain(
        source=f"/home/ada smith/{MARKUP}",
        scored_on=f"/home/ada/{MARKUP}\n---\n",
        layer_errors={f"layers.0.{MARKUP}": 0.1, "layers.2.other": math.nan},
        samples=[Sample(MARKUP, f"</div><script>document.title='ran'</script>{TOKEN}", "x" * 400)],
        settings={
            "run_name": MARKUP,
            "hub_token": "opensesame",
            "notes": f"log in with opensesame or {TOKEN}, then see /home/ada/notes.txt",
            "logging_dir": "/home/ada smith/logs",
            "train_file": [r"C:\Users\ada\a.txt", "https://ada:opensesame@example.org/b.txt"],
            "optim_args": "cache=/home/ada/cache,other=file:///home/ada/more",
            "accelerator_config": {"api_key": "opensesame", "/home/ada/key": {"deep": "/home/ada/deep"}},
        },
        script="/home/ada/recipes/int4.py",
        exports=[f"/home/ada/{MARKUP}.gguf"],
    )

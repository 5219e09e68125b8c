"""The cases of the quality benchmark: each is one method on one model, bit width and token budget."""

from dataclasses import dataclass

SMOL = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TOKENS = 65_536
ROUND_TO_NEAREST = "round-to-nearest"
OURS = "hf_qat"
ABLATIONS = (
    "no channel scaling",
    "no input-error correction",
    "no error feedback between outputs",
    "with reconstruction",
)
SIZE_LIMITED = "--max_size of uniform bits"
SIGNED = "signed scales"
RUINOUS_RATE = "100 times the learning rate"

PEER_VARIANTS: dict[str, dict[str, dict[str, object]]] = {
    "AutoRound": {
        "algorithm extension": {"enable_alg_ext": True},
        "NeUQI": {"enable_neuqi": True},
        "after AWQ": {"alg_configs": ["awq", "signround"]},
        "batch of 8": {"batch_size": 8},
    },
    "GPTQ": {
        "then QAD": {"qad": {}},
        "then QAD at 0.0002": {"qad": {"lr": 2e-4}},
        **{
            f"then QAD at {rate:g} with fixed scales": {"qad": {"lr": rate, "reobserve_weights": False}}
            for rate in (3e-4, 1e-3)
        },
    },
    "torchao QAT": {f"rate {rate:g}": {"rate": rate} for rate in (1e-4, 3e-4)},
}
"""A case's variant is one of these names, or several with commas between them.

`tuning` tries on a few blocks those that CASES leaves out.
"""


@dataclass(frozen=True)
class Case:
    method: str
    model: str = SMOL
    bits: int = 4
    tokens: int = TOKENS
    seed: int = 42
    variant: str = ""

    @property
    def name(self) -> str:
        parts = [self.model_name, f"int{self.bits}", self.method, self.tokens, self.seed, self.variant]
        return "/".join(map(str, parts)).rstrip("/")

    @property
    def is_plain(self) -> bool:
        """Whether the method runs with its defaults, on any grid, and the default seed."""
        return self.seed == Case.seed and self.variant in ("", SIGNED)

    @property
    def has_long_windows(self) -> bool:
        """Whether the case is also scored far beyond the length of its calibration sequences."""
        return self.is_plain and (self.model, self.bits) == (SMOL, 4)

    @property
    def model_name(self) -> str:
        return self.model.rpartition("/")[2]

    @property
    def group_size(self) -> int:
        return 128 if self.model == GPT2 else 64

    @property
    def peer_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"group_size": self.group_size}
        if self.method == "GPTQ":
            settings |= {"num_bits": self.bits, "type": "int", "symmetric": True, "strategy": "group"}
            settings |= {"observer": "mse", "actorder": "weight"}
        else:
            settings |= {"bits": self.bits} | (
                {"sym": True, "iters": 200} if self.method == "AutoRound" else {}
            )
        for name in filter(None, self.variant.split(", ")):
            settings |= PEER_VARIANTS[self.method][name]
        return settings


CASES = [
    Case(ROUND_TO_NEAREST),
    *(Case("torchao QAT", variant=each) for each in ("", *PEER_VARIANTS["torchao QAT"])),
    Case("GPTQ"),
    *(Case("AutoRound", variant=each) for each in ("", "batch of 8")),
    Case(OURS),
    *(Case(OURS, tokens=TOKENS // 8, variant=each) for each in ("", *ABLATIONS, SIZE_LIMITED, RUINOUS_RATE)),
    Case(OURS, tokens=TOKENS * 4),
    *(Case(OURS, seed=seed) for seed in (43, 44)),
    *(Case(method, bits=bits) for bits in (3, 2) for method in (ROUND_TO_NEAREST, "AutoRound", OURS)),
    *(Case(OURS, bits=bits, variant=SIGNED) for bits in (4, 3, 2)),
    *(Case(method, bits=8) for method in (ROUND_TO_NEAREST, OURS)),
    *(
        Case(method, model)
        for model in (GPT2, INSTRUCT)
        for method in (ROUND_TO_NEAREST, "GPTQ", "AutoRound", OURS)
    ),
]

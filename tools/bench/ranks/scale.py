"""Prints the table of docs/scale.md: the formulas, carried to DeepSeek-V3 in bf16."""

from bench.cases import Model
from bench.ranks.traffic import Formulas, Grid
from bench.report import format_table

DEEPSEEK = Model("DeepSeek-V3", "deepseek_v3", hidden=7168, width=2048, experts=256, top_k=8)
GRIDS = {"64 GPUs": Grid(64), "256 GPUs": Grid(256), "64 × 4, sequence": Grid(64, 4, True)}
PREFILL_TOKENS, DECODE_TOKENS = 4096, 16
HEADROOM = 1.25


def describe(grid: Grid) -> dict[str, str]:
    formulas, peers = Formulas(DEEPSEEK, grid, element_bytes=2), grid.shards - 1
    share = formulas.share_of_tokens()
    even = round(HEADROOM * grid.shards * share * PREFILL_TOKENS)

    def megabytes(tokens: int, share: float, backward: bool = False) -> str:
        rows = peers * share * tokens
        return f"{formulas.payload(tokens, rows, rows, backward) / 1e6:.1f}"

    def gigabytes(rows: int, backward: bool = False) -> str:
        return f"{formulas.workspace(PREFILL_TOKENS, rows, backward) / 1e9:.1f}"

    return {
        "Other ranks that a token goes to": f"{peers * share:.1f}",
        "Forward payload, MB": megabytes(PREFILL_TOKENS, share),
        "Backward payload, MB": megabytes(PREFILL_TOKENS, share, backward=True),
        "Forward messages": str(formulas.messages(backward=False)),
        "Backward messages": str(formulas.messages(backward=True)),
        "Control in a pass, at most, MB": f"{formulas.control() / 1e6:.2f}",
        "Forward workspace for any routing, GB": gigabytes(grid.shards * PREFILL_TOKENS),
        f"Forward workspace at {HEADROOM}x an even load, GB": gigabytes(even),
        "Backward workspace at that load, GB": gigabytes(even, backward=True),
        "Saved at that load, GB": f"{formulas.saved(even) / 1e9:.1f}",
        f"Decode of {DECODE_TOKENS} tokens, ragged, MB": megabytes(DECODE_TOKENS, share),
        f"Decode of {DECODE_TOKENS} tokens, fixed, MB": megabytes(DECODE_TOKENS, 1),
    }


def format_projection() -> str:
    columns = {title: describe(grid) for title, grid in GRIDS.items()}
    rows = [
        {"Per rank and layer": name} | {title: column[name] for title, column in columns.items()}
        for name in next(iter(columns.values()))
    ]
    return format_table(rows)


if __name__ == "__main__":
    print(format_projection())

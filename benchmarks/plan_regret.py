"""Score the published laws and the default plan on public runs.

    python benchmarks/plan_regret.py DATA_FOLDER [--write]

Regret is the loss of the run nearest to the advice, in log space, above the best run of its cell,
averaged over the cells. `--write` stores the lines that `rungwise laws` shows.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from rungwise.laws.catalogue import MEASURED_PATH, all_laws
from rungwise.laws.sizes import ModelCounts, RunSize
from rungwise.plan.advice import make_plan
from rungwise.plan.published import PublishedLaws, timescale_decay

STEP_LAW_VOCAB = 65_536  # the tables do not list it; only laws that count embeddings feel it
RATE_LAWS = ("step-law", "deepseek", "porian", "bjorck", "kaplan", "ludziejewski")
SIZE_LAWS = ("chinchilla", "chinchilla-printed", "chinchilla-unrounded", "sardana", "llama3")


@dataclass
class Cell:
    size: RunSize
    runs: pd.DataFrame

    def regret(self, **advice):
        distance = sum(np.log(self.runs[key] / value) ** 2 for key, value in advice.items())
        return self.runs.loss[distance.idxmin()] / self.runs.loss.min() - 1

    @property
    def best(self):
        return self.runs.loc[self.runs.loss.idxmin()]


def step_law_cells(path):
    table = pd.read_csv(path)
    table = table.assign(loss=table["smooth loss"], batch_tokens=table.bs * 2048)
    for _, runs in table.groupby([key for key in ("N", "Na", "D") if key in table]):
        row = runs.iloc[0]
        head = STEP_LAW_VOCAB * row.h
        model = ModelCounts(
            params=row.N + 2 * head,
            embedding_params=2 * head,
            head_params=head,
            idle_params=row.N - row.get("Na", row.N),
            experts=row.get("nume", 1) / row.get("topk", 1),
            attention_width=row.h * row.numl,
        )
        yield Cell(RunSize(model, float(row.D)), runs)


def canonical_cells(table, least_runs):
    for _, runs in table.groupby(["params", "tokens"]):
        row = runs.iloc[0]
        embeddings = row.params - row.params_non_embedding
        model = ModelCounts(
            params=row.params,
            embedding_params=embeddings,
            head_params=embeddings / 2,
            attention_width=row.width * row.depth,
        )
        if len(runs) >= least_runs:
            yield Cell(RunSize(model, float(row.tokens), int(row.seq_len)), runs)


def default_plan(size, **options):
    model = size.model
    return make_plan(
        params=int(model.params),
        params_non_embedding=int(model.non_embedding),
        active_params=int(model.active),
        tokens=int(size.tokens),
        seq_len=size.seq_len,
        **options,
    )


def mean(values):
    return f"{np.mean(list(values)):.3%}"


def score_grids(folder, found):
    for kind, file in (("dense", "steplaw_dense.csv"), ("expert", "steplaw_moe.csv")):
        cells = list(step_law_cells(folder / file))
        where = f"on Step Law's {len(cells)} {kind} cells"
        own = " (in-sample)" if kind == "dense" else " (in-sample: the same paper's runs)"
        settings = [default_plan(cell.size).settings for cell in cells]
        regret = mean(
            cell.regret(lr=chosen.lr, batch_tokens=chosen.batch_tokens)
            for cell, chosen in zip(cells, settings, strict=True)
        )
        found["default plan"].append(f"regret {regret} {where}{own}")
        for name in RATE_LAWS:
            advice = [all_laws()[name].predict(cell.size) for cell in cells]
            regret = mean(
                cell.regret(lr=values["lr"], batch_tokens=values["batch_tokens"])
                for cell, values in zip(cells, advice, strict=True)
            )
            found[name].append(f"regret {regret} {where}{own * (name == 'step-law')}")
        for name, key in (
            ("power-lines", "batch_tokens"),
            ("minicpm", "batch_tokens"),
            ("batch-by-size", "batch_tokens"),
            ("lr-by-size", "lr"),
        ):
            tuned = (replace(c, runs=c.runs.loc[c.runs.groupby(key).loss.idxmin()]) for c in cells)
            regret = mean(c.regret(**{key: all_laws()[name].predict(c.size)[key]}) for c in tuned)
            alone = (
                "batch, at its best rate" if key == "batch_tokens" else "rate, at its best batch"
            )
            found[name].append(f"regret {regret} {where} (the {alone})")


def score_rates_elsewhere(folder, found):
    """One batch and three or four rates per cell, so each law's rate is moved to that batch."""
    table = pd.read_csv(folder / "misfitting_lr.csv")
    table = table[table.tokens >= 1000 * table.batch_tokens]
    table = table.groupby(["params", "tokens", "lr"], as_index=False).first()
    cells = list(canonical_cells(table, least_runs=3))
    for name in (None, *RATE_LAWS):
        source = PublishedLaws(name)
        regret = mean(c.regret(lr=source.lr(c.size, c.best.batch_tokens).value) for c in cells)
        found[name or "default plan"].append(
            f"regret {regret} on {len(cells)} (Mis)Fitting cells of 1,000 steps or more "
            "(the rate, moved to their batch)"
        )


def score_marin(folder, found):
    table = pd.read_csv(folder / "marin_optimizers.csv").query("optimizer == 'adamw'")
    cells = list(canonical_cells(table, least_runs=3))
    plans = [default_plan(c.size, batch_tokens=int(c.best.batch_tokens)) for c in cells]
    free = [default_plan(cell.size) for cell in cells]
    for key, chosen in (
        ("lr", plans),
        ("weight_decay", plans),
        ("batch_tokens", free),
        ("loss", free),
    ):
        intervals = (getattr(plan.recipe, key) for plan in chosen)
        inside = sum(e.low <= c.best[key] <= e.high for e, c in zip(intervals, cells, strict=True))
        found["default plan"].append(
            f"the interval of {key} holds the best run's in {inside} of {len(cells)} Marin cells"
            " (in-sample: the width was set with these cells in view)"
        )
    decays = table[table.varied.isin(["baseline", "weight_decay"]) & (table.weight_decay > 0)]
    cells = list(canonical_cells(decays, least_runs=2))
    rules = {
        "power-lines": lambda c: timescale_decay(c.size, c.best.lr, c.best.batch_tokens),
        "decay-by-size": lambda c: all_laws()["decay-by-size"].predict(c.size)["weight_decay"],
    }
    for name, rule in rules.items():
        regret = mean(cell.regret(weight_decay=rule(cell)) for cell in cells)
        found[name].append(f"regret {regret} on {len(cells)} Marin cells (decay: 0.1 or 0.2 only)")


def score_sizes(folder, found):
    table = pd.read_csv(folder / "brandfonbrener_datasets.csv").query("role != 'target'")
    budgets = np.round(np.log10(table.flops), 1)
    cells = [
        Cell(RunSize(ModelCounts(params=runs.params.iloc[0]), float(runs.tokens.iloc[0])), runs)
        for _, runs in table.groupby(["dataset", budgets])
        if len(runs) >= 5
    ]
    for name in (*SIZE_LAWS, "deepseek-size"):
        law = all_laws()[name]
        regret = mean(cell.regret(tokens=law.predict(cell.size)["best_tokens"]) for cell in cells)
        found[name].append(
            f"regret {regret} on {len(cells)} IsoFLOP sweeps of Brandfonbrener et al."
        )


def score_losses(folder, found):
    """Only on a law's own runs: another laboratory's loss is in another unit."""
    points = pd.read_csv(folder / "chinchilla_points.csv").nsmallest(240, "loss")
    points["params"] = points["Model Size"]
    points["tokens"] = points["Training FLOP"] / (6 * points.params)
    gadre = pd.read_csv(folder / "gadre_overtraining.csv")
    repeats = pd.read_csv(folder / "muennighoff_data_constrained.csv")
    tables = dict.fromkeys(SIZE_LAWS[:4], points)
    tables |= {f"gadre-{name}": runs for name, runs in gadre.groupby("dataset")}
    tables["muennighoff"] = repeats[repeats.in_paper_fit.astype(bool)]
    for name, runs in tables.items():
        errors = []
        for _, row in runs.iterrows():
            unique = row.get("unique_tokens", np.inf)
            size = RunSize(ModelCounts(params=row.params), float(row.tokens), unique_tokens=unique)
            errors.append(abs(all_laws()[name].predict(size)["loss"] / row.loss - 1))
        found[name].append(
            f"median loss error {np.median(errors):.1%} on its own {len(runs)} runs (in-sample)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    found = defaultdict(list)
    for score in (score_grids, score_rates_elsewhere, score_marin, score_sizes, score_losses):
        score(options.folder, found)
    for name, lines in found.items():
        print(name, *lines, sep="\n  ")
    if options.write:
        del found["default plan"]
        MEASURED_PATH.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    main()

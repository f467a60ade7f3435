"""The audit's rates on the zoo, and the other rules' beside them: `python benchmarks/audit_rates.py [SELECTOR...]`."""

import time
from collections import Counter
from typing import Annotated

import typer

from npu_kit import BadInput
from npu_kit.zoo import specimens
from npu_kit.zoo.rates import mistakes, run_trial

CAUGHT, EXPLAINED = 0.95, 0.8  # the targets, with no false alarm


def main(
    selectors: Annotated[
        list[str] | None, typer.Argument(help="Ops, kernels (gelu:always_tanh), sound, faulty")
    ] = None,
    all_dtypes: Annotated[bool, typer.Option(help="Every dtype in which a label holds, not one a kernel.")] = False,
    causes: Annotated[bool, typer.Option(help="Print the right causes too.")] = False,
    tier: str = "quick",
    seed: int = 0,
) -> None:
    """Audit the zoo's kernels, and print the rates. Exit with 1 if a target is missed."""
    try:
        chosen = specimens(*selectors or ())
    except BadInput as error:
        raise typer.BadParameter(str(error)) from None
    trials, started = [], time.process_time()
    for specimen in chosen:
        for dtype in specimen.dtypes if all_dtypes else [None]:
            trials.append(trial := run_trial(specimen, dtype, tier=tier, seed=seed))
            if trial.outcome != "passed" and (causes or trial.outcome != "explained"):
                print(f"{trial.outcome}: {specimen.name} in {trial.dtype}. {specimen.description}")
                print(f"  {trial.verdict}: {trial.cause or 'no cause'}", flush=True)
    count = Counter(trial.outcome for trial in trials)
    caught = count["explained"] + count["wrong cause"]
    print(f"\ncaught        {caught} of {caught + count['missed']} faulty kernels")
    print(f"false alarms  {count['false alarm']} of {count['false alarm'] + count['passed']} sound kernels")
    print(f"right causes  {count['explained']} of {caught} caught")
    print(f"CPU time      {time.process_time() - started:.0f} s for {len(trials)} audits\n")
    print(mistakes(trials).to_string())
    if count["false alarm"] or caught < CAUGHT * (caught + count["missed"]) or count["explained"] < EXPLAINED * caught:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

"""How close the projected size of a request is to a real tokenizer's count. Run: python -m benchmarks.projection"""

import argparse
import asyncio
from statistics import median

from tests.compaction.long_run import CORPORA, TOKENIZER, long_run


async def main(turns, tokenizer):
    columns = "Projection within 10% | bytes/4 within 10% | Real over bytes/4 | Shortenings | Summaries | Overflows"
    print(f"| Results | {columns} |")
    print("|---" * 7 + "|")
    for corpus in CORPORA:
        run = await long_run(corpus, turns, tokenizer=tokenizer)
        shares = " | ".join(f"{run.share_within_a_tenth(column):.1%}" for column in (1, 2))
        drift = median(real / quarter for real, _, quarter in run.counts)
        compactions = " | ".join(str(run.strategies.count(one)) for one in ("shorten", "summarise"))
        print(f"| {corpus} | {shares} | {drift:.2f} | {compactions} | {run.overflows} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2_000)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a Hugging Face model with a tokenizer.json")
    asyncio.run(main(**vars(parser.parse_args())))

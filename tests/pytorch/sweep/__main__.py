"""Holds a tiny random model of every family of transformers against `eager`: `make test-models`."""

import argparse
import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs fetch a backbone by name.
os.environ.setdefault("DISPATCHER_TARGET", "emu:gfx942")

import transformers

from dispatcher.transformers import register
from tests.pytorch.sweep.judge import families, judge
from tests.pytorch.sweep.whole_trial import WholeTrial

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("families", nargs="*", help="folders of transformers.models; all by default")
parser.add_argument(
    "--resume", type=Path, help="keeps the verdicts in this file, and runs only what it lacks"
)
options = parser.parse_args()
if unknown := set(options.families) - set(families()):
    parser.error(f"transformers has no {', '.join(sorted(unknown))}")

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
register()
verdicts = json.loads(options.resume.read_text()) if options.resume and options.resume.exists() else {}
for family in options.families or [each for each in families() if each not in verdicts]:
    verdict = verdicts[family] = asdict(judge(family, WholeTrial))
    print(f"{family}: {verdict['status']}", *verdict["cases"], flush=True)
    if verdict["status"] != "matched" or options.families:
        print(*(f"    {note}\n" for note in verdict["notes"]), sep="", end="")
    if options.resume:
        options.resume.write_text(json.dumps(verdicts, indent=1))

counts = Counter(each["status"] for each in verdicts.values())
matched = [each for each in verdicts.values() if each["status"] == "matched"]
print(f"\ntransformers {transformers.__version__}, {len(verdicts)} families: {dict(counts)}")
print(f"Matched, with some attention left to transformers: {sum(each['in_part'] for each in matched)}")
print(
    f"Matched, with some attention that no input reached: {sum(bool(each['unreached']) for each in matched)}"
)
print(f"Matched, by case: {dict(Counter(case for each in matched for case in each['cases']))}")
raise SystemExit(bool(counts["wrong"]))

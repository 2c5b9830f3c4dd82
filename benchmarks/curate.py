"""`burnish data clean --duplicates near`: what it finds, its speed beside datatrove's MinHash stages, and its memory.

    python benchmarks/curate.py recall FILE...
    python benchmarks/curate.py speed FILE... --rows 100000 [--datatrove PYTHON] [--kind mixed|prose|alike|copies]

The files are JSON Lines of real text. `PYTHON` has datatrove, with orjson, spacy, regex, tokenizers, xxhash<4 and nltk.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDED = "please kindly now really just thanks carefully again also then simply exactly indeed here".split()  # noqa: SIM905
PHRASES = ("Please answer carefully.", "Think step by step.", "Thanks!", "Here is a question for you:")


def recased(text, rng):
    return rng.choice([str.upper, str.lower, str.title, str.swapcase])(text)


def respaced(text, rng):
    return re.sub(" ", lambda _: rng.choice([" ", " ", " ", "  ", "\n", "\t"]), text) + rng.choice([" ", "\n"])


def with_words(text, rng):
    words = text.split(" ")
    for _ in range(rng.randint(1, 4)):
        words.insert(rng.randint(0, len(words)), rng.choice(ADDED))
    return " ".join(words)


def with_phrase(text, rng):
    return " ".join(rng.sample([text, rng.choice(PHRASES)], 2))


def with_all(text, rng):
    """Words at the start, in the middle and at the end, in capitals, and spaced anew."""
    words, (first, middle, last) = text.split(" "), rng.sample(ADDED, 3)
    words.insert(len(words) // 2, middle)
    return respaced(" ".join([first, *words, last]).upper(), rng)


CHANGES = (recased, respaced, with_words, with_phrase, with_all)


def near_copy(row, change, rng):
    """One of its texts is changed, or all of them."""
    names = [name for name, value in row.items() if isinstance(value, str)]
    return row | {name: change(row[name], rng) for name in (names if rng.random() < 0.5 else [rng.choice(names)])}


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def recall(files):
    from burnish.curate import clean

    rng, sets = random.Random(0), {Path(path).name: read(path) for path in files}
    rows = [row for each in sets.values() for row in each]
    system = "\n".join(row["question"] for row in rows[:30])
    sets["questions alone"] = [{"prompt": row["question"]} for row in rows]
    sets["questions after one long preamble"] = [{"prompt": f"{system}\n{row['question']}"} for row in rows[30:]]
    answered = [(row["question"], each) for row in rows if "wrong" in row for each in {row["right"], *row["wrong"]}]
    sets["several answers to each question"] = [{"prompt": a, "completion": b} for a, b in sorted(answered)]
    print(
        "| Data | Originals | Dropped alone | Dropped for another | "
        + " | ".join(each.__name__ for each in CHANGES)
        + " | All |"
    )
    for name, originals in sets.items():
        changes = [CHANGES[at % len(CHANGES)] for at in range(len(originals))]
        copies = [near_copy(row, change, rng) for row, change in zip(originals, changes, strict=True)]
        # Shuffled, a copy may come first. It is found if just one of the two is dropped, and for the other.
        mixed = rng.sample([*enumerate(originals), *enumerate(copies)], 2 * len(originals))
        dropped = clean([row for _, row in mixed], duplicates="near").dropped()
        pairs = [[mixed[int(each[part].split()[-1])][0] for part in ("source", "cause")] for each in dropped]
        found = {first for first, second in pairs if first == second}
        hits = [[at in found for at, own in enumerate(changes) if own in kinds] for kinds in (*zip(CHANGES), CHANGES)]
        shares = " | ".join(f"{sum(each) / len(each):.1%}" for each in hits)
        wrong = f"{clean(originals, duplicates='near').reasons.total()} | {len(pairs) - len(found)}"
        print(f"| {name} | {len(originals):,} | {wrong} | {shares} |")


def made_rows(files, count, kind):
    """Texts of six sentences from the files. A tenth are near-copies of earlier ones, or all are for `copies`."""
    rng = random.Random(0)
    texts = [value for path in files for row in read(path) for value in row.values() if isinstance(value, str)]
    texts = texts if kind == "mixed" else [re.sub(r"\d+", "", text) for text in texts]  # digits tell rows apart cheaply
    sentences = sorted({each for text in texts for each in re.split(r"(?<=[.?]) |\n", text) if len(each) > 30})
    words = sorted({word for each in sentences for word in each.split() if word.isalpha()})
    template, earlier = " ".join(rng.sample(sentences, 6)), []
    for number in range(count):
        if kind == "copies":
            yield with_all(template, rng) if number else template
        elif earlier and rng.random() < 0.1:
            yield rng.choice(CHANGES)(rng.choice(earlier), rng)
        else:
            own = [template, *rng.sample(words, 3)] if kind == "alike" else rng.sample(sentences, 6)
            earlier.append(" ".join(own))
            yield earlier[-1]


def datatrove(folder):
    """Its four stages with their default settings, on two processes where a stage can use them."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    config, reader = minhash.MinhashConfig(), JsonlReader(f"{folder}/halves")
    signatures, buckets, remove = (f"{folder}/{name}" for name in ("signatures", "buckets", "remove"))
    aside, kept = (JsonlWriter(f"{folder}/{name}", compression=None) for name in ("aside", "kept"))
    stages = (
        ([reader, minhash.MinhashDedupSignature(signatures, config)], 2),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, remove, config)], 1),
        ([reader, minhash.MinhashDedupFilter(remove, exclusion_writer=aside), kept], 2),
    )
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{folder}/logs{number}"
        LocalPipelineExecutor(steps, tasks, min(tasks, 2), logging_dir=logs, start_method="fork").run()


def timed(command):
    """Seconds, and the most memory of any one process in MB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def write_rows(files, count, kind, folder):
    (folder / "halves").mkdir()
    with (folder / "halves" / "0.jsonl").open("w") as first, (folder / "halves" / "1.jsonl").open("w") as second:
        for number, text in enumerate(made_rows(files, count, kind)):
            print(json.dumps({"id": str(number), "text": text}), file=first if 2 * number < count else second)


def speed(files, count, kind, python):
    """Both run as whole commands, their start included."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, as a child's peak memory counts its parent's.
        timed([sys.executable, __file__, "write", *files, f"--rows={count}", f"--kind={kind}", f"--folder={name}"])
        halves = sorted((folder / "halves").iterdir())
        flags = ["--duplicates=near", f"--output={name}/kept/a.jsonl"]
        commands = {"Burnish": [sys.executable, "-m", "burnish", "data", "clean", *halves, *flags]}
        commands |= {"datatrove": [python, __file__, "datatrove", name]} if python else {}
        for tool, command in commands.items():
            seconds, memory = timed(command)
            outputs = [path for path in (folder / "kept").iterdir() if "dropped" not in path.name]
            kept = sum(1 for path in outputs for _ in path.open("rb"))
            for path in outputs:
                path.unlink()
            print(
                f"{tool}, {kind}: {count:,} rows ({sum(each.stat().st_size for each in halves) / 1e6:,.0f} MB) in "
                f"{seconds:.1f} s, {count / seconds:,.0f} rows/s, {memory:,.0f} MB of memory, {count - kept:,} dropped"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["recall", "speed", "write", "datatrove"])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--kind", choices=["mixed", "prose", "alike", "copies"], default="mixed")
    parser.add_argument("--datatrove", metavar="PYTHON")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job == "recall":
        recall(given.files)
    elif given.job == "speed":
        speed(given.files, given.rows, given.kind, given.datatrove)
    elif given.job == "write":
        write_rows(given.files, given.rows, given.kind, given.folder)
    else:
        datatrove(*given.files)

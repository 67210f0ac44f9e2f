"""What each command does. It checks its input first, and only then imports torch."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import bundle, checks, reader
from explorer.app.state.setup import MODELS
from explorer.core.policies import POLICIES, Policy, Quantized, Sink
from explorer.record.files import check_writable
from explorer.studies.given import given_texts

if TYPE_CHECKING:
    from explorer.core.runtime.model import Model

KINDS = {name.lower(): kind for name, kind in POLICIES.items()}
KNOBS = {name: knob for kind in POLICIES.values() for name, knob in kind.knobs().items()}


def dashboard(options: Namespace) -> None:
    from explorer.app.launch import Launch
    from explorer.app.serve.server import serve

    Sink(options.sinks, options.window)
    checks.number("--memory-mb", options.memory_mb, 1)
    checks.number("--port", options.port, 0, 65535)
    text = options.text and str(options.text.resolve())
    if text:
        reader.read_file(text, options.encoding)
    elif options.encoding:
        raise ValueError("--encoding needs --text")
    folder = Path(options.model)
    model = str(folder.resolve()) if folder.is_dir() else options.model
    machine = options.device, options.dtype, options.memory_mb
    Launch(model, options.sinks, options.window, *machine, text, options.encoding).export()
    address = options.host, options.port, options.token
    serve(bundle.DASHBOARD, *address, not options.no_browser, options.base_url)


def choose(options: Namespace) -> None:
    for budget in options.budget_mb:
        checks.number("--budget-mb", budget, 1e-6)
    texts = list(given_texts(options.paths, options.encoding))
    from explorer.studies.choosing.choice import choose

    names = ("budget_mb", "bits", "kv_dtype", "engine", "by", "max_tokens", "new_tokens")
    kinds = options.policies and [KINDS[name] for name in options.policies]
    given = {name: getattr(options, name) for name in names}
    _study(options, partial(choose, texts=texts, policies=kinds, **given))


def sweep(options: Namespace) -> None:
    text = reader.read_text(options.file, encoding=options.encoding)
    from explorer.studies.sweep import sweep

    given = {name: getattr(options, name) for name in ("windows", "tolerance", "max_tokens")}
    _study(options, partial(sweep, text=text, sinks=options.counts, **given))


def longbench(options: Namespace) -> None:
    from explorer.studies.longbench import inputs, scoring

    rows = inputs.Inputs(options.files, options.encoding)
    prompts = inputs.read_prompts(options.prompts, list(rows.counts))
    policy = _policy(options)
    if options.max_length is not None:
        checks.whole("--max-length", options.max_length, 2)
    from explorer.studies.longbench.run import claiming, run

    with claiming(options.out):
        model = _load(options)
        run(model, policy, rows, prompts, options.out, options.max_length)
    _, report = scoring.score_files([options.out / f"{task}.jsonl" for task in rows.counts])
    print(f"{model.name}, {policy.label}\n{report}")
    if not options.prompts:
        print("Scores depend on the prompts. To compare with published ones, give --prompts.")


def score(options: Namespace) -> None:
    from explorer.studies.longbench.scoring import score_folder

    print(score_folder(options.folder, all_e=options.e))


def bench(options: Namespace) -> None:
    from explorer.bench import report

    groups = set(options.groups)
    if options.model != MODELS[0] and groups and groups <= {"book", "endless", "gpu"}:
        raise ValueError("--model does not apply to book, endless and gpu, which have their own")
    if options.book and groups and "book" not in groups:
        raise ValueError("--text applies only to the group book")
    report(options.groups, options.model, options.device, options.book)


def _load(options: Namespace) -> "Model":
    from explorer.core.runtime.load import load

    return load(options.model, options.device, options.dtype)


def _study(options: Namespace, study: Callable[..., Any]) -> None:
    from tqdm import tqdm

    if options.csv:
        check_writable(options.csv)
    model = _load(options)
    with tqdm(total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = study(model, progress=lambda share: bar.update(share - bar.n))
    print(result)
    if options.csv:
        result.to_csv(options.csv)


def _policy(options: Namespace) -> Policy:
    from explorer.studies.longbench.inputs import read_snapkv

    given = {name: vars(options)[f"knob_{name}"] for name in KNOBS}
    fields = {name: value for name, value in given.items() if value is not None}
    policy: Policy
    if options.snapkv_config:
        if fields or options.policy not in (None, "snapkv"):
            raise ValueError("--snapkv-config sets the whole policy; leave out the other settings")
        policy = read_snapkv(options.snapkv_config)
    else:
        policy = KINDS[options.policy or "dense"](**fields)
    return Quantized(policy, options.bits) if options.bits else policy

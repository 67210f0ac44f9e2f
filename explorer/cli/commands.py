"""What each command does. It checks its input first, and only then imports torch."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import bundle, checks, reader
from explorer.app.state.setup import MODELS
from explorer.cli.outputs import model_files, refuse_overwriting
from explorer.cli.policy import KINDS, PolicyOptions
from explorer.policies import Sink
from explorer.record.files import check_writable
from explorer.studies.given import given_texts

if TYPE_CHECKING:
    from explorer.core.checked_model import Model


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
    _check_csv(options, options.paths)
    from explorer.studies.choosing.choice import choose

    names = ["budget_mb", "formats", "bits", "kv_dtype", "engine", "by", "race", "max_tokens"]
    names += ["new_tokens", "reply_tokens", "template_options"]
    kinds = options.policies and [KINDS[name] for name in options.policies]
    given = {name: getattr(options, name) for name in names}
    _study(options, partial(choose, texts=texts, policies=kinds, **given))


def sweep(options: Namespace) -> None:
    text = list(given_texts(options.file, options.encoding))
    _check_csv(options, [options.file])
    from explorer.studies.sweep import sweep

    given = {name: getattr(options, name) for name in ("windows", "tolerance", "max_tokens")}
    _study(options, partial(sweep, text=text, sinks=options.counts, **given))


def longbench(options: Namespace) -> None:
    from explorer.studies.longbench import folder, inputs, scoring

    rows = inputs.Inputs(options.files, options.encoding)
    if bool(options.prompts) == options.own_prompts:
        raise ValueError(
            "scores depend on the prompts, so give one of --prompts dataset2prompt.json (from "
            "LongBench's repository, to compare with published scores) and --own-prompts"
        )
    prompts = inputs.read_prompts(options.prompts, list(rows.counts))
    wanted = PolicyOptions(options)
    if options.max_length is not None:
        checks.whole("--max-length", options.max_length, 2)
    read = [*options.files, options.prompts, *wanted.files]
    refuse_overwriting(folder.files_written(options.out, rows.counts), read)
    scoring.read_result(options.out)  # one that cannot be added to is refused before the work
    with folder.claiming(options.out):
        from explorer.studies.longbench.run import run
        from explorer.studies.replies import Asking

        policy = wanted.on(model := _load(options))
        asking = Asking.of(model, options.reply_tokens, options.template_options)
        run(model, policy, rows, prompts, options.out, options.max_length, asking)
        report = scoring.score_tasks(options.out, rows.counts)
    print(f"{model.name}, {policy.label}\n{report}")


def score(options: Namespace) -> None:
    from explorer.studies.longbench import folder, scoring

    refuse_overwriting([options.folder / folder.RESULT], options.folder.glob("*.jsonl"))
    print(scoring.score_folder(options.folder, all_e=options.e))


def bench(options: Namespace) -> None:
    from explorer.bench import report

    groups = set(options.groups)
    if options.model != MODELS[0] and groups and groups <= {"book", "endless"}:
        raise ValueError("--model does not apply to book and endless, which have their own")
    if options.book and groups and "book" not in groups:
        raise ValueError("--text applies only to the group book")
    report(options.groups, options.model, options.device, options.book)


def doctor(options: Namespace) -> None:
    from explorer.bench.doctor import report

    if not report(options.name, options.device, options.full):
        raise ValueError("a check failed; please paste the report above into a bug report")


def _load(options: Namespace) -> "Model":
    from explorer.loading.load import load

    return load(options.model, options.device, options.dtype)


def _check_csv(options: Namespace, inputs: list[Path]) -> None:
    if options.csv:
        check_writable(options.csv)
        refuse_overwriting([options.csv], [*inputs, *model_files(options.model)])


def _study(options: Namespace, study: Callable[..., Any]) -> None:
    from tqdm import tqdm

    model = _load(options)
    with tqdm(total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = study(model, progress=lambda share: bar.update(share - bar.n))
    print(result)
    if options.csv:
        result.to_csv(options.csv)

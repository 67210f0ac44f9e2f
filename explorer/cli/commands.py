"""What each command does. It checks its input first, and only then imports torch."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer import bundle, checks, reader
from explorer.app.state.setup import MODELS
from explorer.cli.outputs import model_files, refuse_overwriting
from explorer.cli.policy import KINDS, PolicyOptions, require_suits
from explorer.policies import Sink
from explorer.policies.opening import open_policy
from explorer.record.files import check_writable
from explorer.studies.given import given_texts

if TYPE_CHECKING:
    from explorer.core.checked_model import Model


def dashboard(options: Namespace) -> None:
    from explorer.app.launch import Launch
    from explorer.app.serve.server import serve

    sinks = Launch.sinks if options.sinks is None else options.sinks
    window = Launch.window if options.window is None else options.window
    Sink(sinks, window)
    policy_file = options.policy_file and str(options.policy_file.resolve())
    if policy_file:
        if options.sinks is not None or options.window is not None:
            raise ValueError("--policy-file sets the whole policy; leave out --sinks and --window")
        open_policy(options.policy_file)
    checks.number("--memory-mb", options.memory_mb, 1, checks.MOST_MB)
    checks.number("--port", options.port, 0, 65535)
    text = options.text and str(options.text.resolve())
    if text:
        reader.read_file(text, options.encoding)
    elif options.encoding:
        raise ValueError("--encoding needs --text")
    folder = Path(options.model)
    model = str(folder.resolve()) if folder.is_dir() else options.model
    machine = options.device, options.dtype, options.memory_mb
    Launch(model, sinks, window, *machine, text, options.encoding, policy_file).export()
    address = options.host, options.port, options.token
    serve(bundle.DASHBOARD, *address, not options.no_browser, options.base_url)


def choose(options: Namespace) -> None:
    for budget in options.budget_mb:
        checks.number("--budget-mb", budget, 1e-6)
    texts = list(given_texts(options.paths, options.encoding))
    saved = {path: open_policy(path) for path in options.policy_paths}
    if options.policies == [] and not saved:
        raise ValueError("--policies needs at least one name, unless there is a --policy-file")
    _check_outputs(options, [options.csv, options.save_best], [*options.paths, *saved])
    from explorer.studies.choosing.candidates import usual_kinds
    from explorer.studies.choosing.choice import choose

    model = _load(options)
    for path, policy in saved.items():
        require_suits(model, policy, path)
    kinds = usual_kinds() if options.policies is None else [KINDS[x] for x in options.policies]
    names = ["budget_mb", "formats", "bits", "kv_dtype", "engine", "by", "race", "max_tokens"]
    names += ["cut", "fit", "new_tokens", "reply_tokens", "template_options"]
    given = {name: getattr(options, name) for name in names}
    policies: list[Any] = [*saved.values(), *kinds]
    so_far: deque[Any] = deque(maxlen=1)
    given |= {"policies": policies, "on_result": so_far.append}
    try:
        choice = _study(options, partial(choose, model, texts, **given))
    except KeyboardInterrupt:
        if so_far:
            _report(options, so_far[0].stopped())
        raise
    if options.save_best:
        choice.best.save(options.save_best)


def sweep(options: Namespace) -> None:
    text = list(given_texts(options.file, options.encoding))
    _check_outputs(options, [options.csv], [options.file])
    from explorer.studies.sweep import sweep

    given = {name: getattr(options, name) for name in ("windows", "tolerance", "max_tokens")}
    _study(options, partial(sweep, _load(options), text, sinks=options.counts, **given))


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
    if options.book and groups and not groups & {"book", "cuts"}:
        raise ValueError("--text applies only to the groups book and cuts")
    if groups and ("fitted" in groups) != bool(options.novels):
        raise ValueError("the group fitted and --novels FIT JUDGE go together")
    report(options.groups, options.model, options.device, options.book, options.novels)


def doctor(options: Namespace) -> None:
    from explorer.bench.doctor import report

    if not report(options.name, options.device, options.full):
        raise ValueError("a check failed; please paste the report above into a bug report")


def _load(options: Namespace) -> "Model":
    from explorer.loading.load import load

    return load(options.model, options.device, options.dtype)


def _check_outputs(options: Namespace, given: list[Path | None], inputs: list[Path]) -> None:
    if not (outputs := [path for path in given if path]):
        return
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError(f"cannot write two results to {outputs[0]}")
    for path in outputs:
        check_writable(path)
    refuse_overwriting(outputs, [*inputs, *model_files(options.model)])


def _study(options: Namespace, study: Callable[..., Any]) -> Any:
    from tqdm import tqdm

    with tqdm(total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = study(progress=lambda share: bar.update(share - bar.n))
    _report(options, result)
    return result


def _report(options: Namespace, result: Any) -> None:
    print(result)
    if options.csv:
        result.to_csv(options.csv)

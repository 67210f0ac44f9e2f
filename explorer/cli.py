"""The `sink-explorer` command. Each command imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from explorer import bundle, checks, reader
from explorer.app.state.setup import DTYPES, MODELS
from explorer.core.policies import POLICIES, Policy, Quantized, Sink

_KNOBS = {name: knob for kind in POLICIES.values() for name, knob in kind.knobs().items()}


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.run is not _dashboard and options.memory_mb != 512:
            raise ValueError("--memory-mb applies only to the dashboard")
        options.run(options)
    except (ValueError, MemoryError, OSError) as error:
        print(f"sink-explorer: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sink-explorer",
        description="With no command, serve the dashboard.",
        allow_abbrev=False,
    )
    _model_options(parser, _dashboard)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--window", type=int, default=60)
    parser.add_argument("--memory-mb", type=float, default=512, help="for a run's attention")
    parser.add_argument("--text", type=Path, metavar="FILE", help="read this instead of a sample")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8866, help="0 takes any free port")
    parser.add_argument("--token", help="the page's password (default: a random one)")
    parser.add_argument("--no-browser", action="store_true")
    commands = parser.add_subparsers(title="commands")

    def command(name: str, run: Callable[..., None], about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        return _model_options(sub, run, inherit=True)

    sweep = command("sweep", _sweep, "find the smallest cache that is good enough for a text")
    sweep.add_argument("file", type=Path)
    sweep.add_argument("--sinks", dest="counts", type=int, nargs="+", default=[0, 1, 4])
    sweep.add_argument("--windows", type=int, nargs="+", default=[32, 64, 128, 256])
    sweep.add_argument("--tolerance", type=float, default=0.05, help="0.05 is within 5%% of dense")
    sweep.add_argument("--max-tokens", type=int, default=2048)
    sweep.add_argument("--csv", type=Path, metavar="FILE")

    longbench = command("longbench", _longbench, "score a policy on local LongBench files")
    longbench.add_argument("files", type=Path, nargs="+", metavar="FILE.jsonl")
    longbench.add_argument("--policy", type=str.lower, choices=[name.lower() for name in POLICIES])
    for name, knob in _KNOBS.items():
        kind = str if knob.choices else float if knob.real else int
        longbench.add_argument(
            f"--{name.replace('_', '-')}", dest=f"knob_{name}", type=kind, metavar=name.upper()
        )
    longbench.add_argument("--bits", type=int, choices=(8, 4), help="store the cache quantized")
    longbench.add_argument("--snapkv-config", type=Path, metavar="FILE")
    longbench.add_argument("--prompts", type=Path, metavar="FILE", help="dataset2prompt.json")
    longbench.add_argument("--max-length", type=int, help="longer prompts lose their middle")
    longbench.add_argument("--out", type=Path, default=Path("predictions"), metavar="FOLDER")

    bench = command("bench", _bench, "measure speed and memory on this machine")
    bench.add_argument(
        "groups",
        nargs="*",
        help="reading, step, compiled, lookahead, book, endless, page, gpu; default: all",
    )
    bench.add_argument(
        "--text", dest="book", type=Path, metavar="FILE", help="a long text, for book"
    )
    return parser


def _model_options(
    parser: argparse.ArgumentParser, run: Callable[..., None], inherit: bool = False
) -> argparse.ArgumentParser:
    model, auto = (argparse.SUPPRESS,) * 2 if inherit else (MODELS[0], "auto")
    parser.add_argument("--model", default=model, help="a name on huggingface.co, or a folder")
    parser.add_argument("--device", default=auto, help="auto, cuda, mps or cpu")
    parser.add_argument("--dtype", default=auto, choices=DTYPES)
    parser.set_defaults(run=run)
    return parser


def _dashboard(options: argparse.Namespace) -> None:
    from explorer.app.launch import Launch
    from explorer.app.serve.server import serve

    Sink(options.sinks, options.window)
    checks.number("--memory-mb", options.memory_mb, 1)
    checks.number("--port", options.port, 0, 65535)
    text = options.text and str(options.text.resolve())
    if text:
        reader.read_file(text)
    folder = Path(options.model)
    model = str(folder.resolve()) if folder.is_dir() else options.model
    machine = options.device, options.dtype, options.memory_mb
    Launch(model, options.sinks, options.window, *machine, text).export()
    serve(bundle.DASHBOARD, options.host, options.port, options.token, not options.no_browser)


@contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    from tqdm import tqdm

    with tqdm(total=1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:

        def update(share: float) -> None:
            bar.update(share - bar.n)

        yield update


def _sweep(options: argparse.Namespace) -> None:
    text = reader.read_text(options.file)
    from explorer.core.runtime.load import load
    from explorer.studies.sweep import sweep

    model = load(options.model, options.device, options.dtype)
    with _progress_bar() as progress:
        limits = {"tolerance": options.tolerance, "max_tokens": options.max_tokens}
        result = sweep(model, text, options.counts, options.windows, **limits, progress=progress)
    print(result)
    if options.csv:
        result.to_csv(options.csv)


def _longbench(options: argparse.Namespace) -> None:
    from explorer.studies.longbench import inputs

    tasks = inputs.read_tasks(options.files)
    prompts = inputs.read_prompts(options.prompts, list(tasks))
    fields = {
        name: value for name in _KNOBS if (value := vars(options)[f"knob_{name}"]) is not None
    }
    policy: Policy
    if options.snapkv_config:
        if fields or options.policy not in (None, "snapkv"):
            raise ValueError("--snapkv-config sets the whole policy; leave out the other settings")
        policy = inputs.read_snapkv(options.snapkv_config)
    else:
        kinds = {name.lower(): kind for name, kind in POLICIES.items()}
        policy = kinds[options.policy or "dense"](**fields)
    if options.bits:
        policy = Quantized(policy, options.bits)
    if options.max_length is not None:
        checks.whole("--max-length", options.max_length, 2)

    from explorer.core.runtime.load import load
    from explorer.studies.longbench.run import run

    model = load(options.model, options.device, options.dtype)
    scores = run(model, policy, tasks, prompts, options.out, options.max_length)
    print(f"{model.name}, {policy.label}\n{scores.to_string(index=False, float_format='%.2f')}")
    if not options.prompts:
        print("Scores depend on the prompts. To compare with published ones, give --prompts.")


def _bench(options: argparse.Namespace) -> None:
    from explorer.bench import report

    if (
        options.model != MODELS[0]
        and options.groups
        and {*options.groups} <= {"book", "endless", "gpu"}
    ):
        raise ValueError("--model does not apply to book, endless and gpu, which have their own")
    if options.dtype != "auto":
        raise ValueError("--dtype does not apply to bench, whose figures are for the usual one")
    report(options.groups, options.model, options.device, options.book)


if __name__ == "__main__":
    sys.exit(main())

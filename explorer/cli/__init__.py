"""The `sink-explorer` command's options. commands.py does the work."""

import json
import sys
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from explorer.app.state.catalogue import FIELDS
from explorer.app.state.setup import DTYPES, MODELS
from explorer.cli import commands
from explorer.cli.policy import KINDS, KNOBS, SPARSITY
from explorer.policies.formats import FORMATS, format_named
from explorer.serving import ENGINES, engine_named
from explorer.studies.layouts import CUTS

_FORMATS = f"to store the cache in: {', '.join(FORMATS)}"
# Commands may take these before or after their name.
_SHARED: dict[str, dict[str, Any]] = {
    "model": {"default": MODELS[0], "help": "a name on huggingface.co, or a folder"},
    "device": {"default": "auto", "help": "auto, cuda, mps or cpu"},
    "dtype": {"default": "auto", "choices": DTYPES},
    "encoding": {"help": "of the files, such as cp1252 (default: UTF-8 for JSON, else detected)"},
}


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        if options.command:
            _refuse_unused(options, parser.parse_args([]))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Note: {message}", file=sys.stderr)
            options.run(options)
    except (ValueError, MemoryError, OSError) as error:
        print(f"sink-explorer: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _refuse_unused(options: Namespace, defaults: Namespace) -> None:
    for name, default in vars(defaults).items():
        if name not in ("command", "run", *options.takes) and getattr(options, name) != default:
            where = "applies only to the dashboard"
            if name in _SHARED:
                where = f"does not apply to {options.command}"
            raise ValueError(f"--{name.replace('_', '-')} {where}")


def _parser() -> ArgumentParser:
    about = "With no command, serve the dashboard."
    parser = ArgumentParser(prog="sink-explorer", description=about, allow_abbrev=False)
    for name, settings in _SHARED.items():
        parser.add_argument(f"--{name}", **settings)
    _dashboard_options(parser)
    listed = parser.add_subparsers(title="commands", dest="command")

    def command(run: Callable[[Namespace], None], about: str, *takes: str) -> ArgumentParser:
        sub = listed.add_parser(run.__name__, help=about, description=about, allow_abbrev=False)
        for name in takes:
            sub.add_argument(f"--{name}", **_SHARED[name]).default = SUPPRESS
        sub.set_defaults(run=run, takes=takes)
        return sub

    _choose_options(command(commands.choose, "find the best policy within a budget", *_SHARED))
    _sweep_options(command(commands.sweep, "find the smallest Sink that is good enough", *_SHARED))
    _longbench_options(command(commands.longbench, "run a policy on LongBench files", *_SHARED))

    score = command(commands.score, "score a folder of LongBench predictions")
    score.add_argument("folder", type=Path, help="it holds TASK.jsonl, and gets result.json")
    score.add_argument("--e", action="store_true", help="all files are of LongBench-E")

    bench = command(commands.bench, "measure speed and memory on this machine", "model", "device")
    groups = (
        "reading, batches, knockouts, choose, questions, cuts, budgets, formats, step, compiled, "
        "lookahead, book, endless, page, fitted"
    )
    bench.add_argument("groups", nargs="*", help=f"{groups}; default: all")
    bench.add_argument("--text", dest="book", type=Path, metavar="FILE", help="for book and cuts")
    bench.add_argument(
        "--novels",
        nargs=2,
        type=Path,
        metavar=("FIT", "JUDGE"),
        help="two long texts, for fitted, which runs only with them",
    )
    bench.add_argument("--dtype", default=SUPPRESS, help=SUPPRESS)  # "auto" has always been taken

    about = "check this machine in a minute, and print a report for a bug report"
    doctor = command(commands.doctor, about, "device")
    doctor.add_argument("name", nargs="?", metavar="MODEL", help="default: a random Llama")
    doctor.add_argument("--full", action="store_true", help="5,000 steps, and 32,000 tokens")
    return parser


def _dashboard_options(parser: ArgumentParser) -> None:
    parser.set_defaults(run=commands.dashboard)
    parser.add_argument("--sinks", type=int, help="default: 4")
    parser.add_argument("--window", type=int, help="default: 60")
    parser.add_argument("--policy-file", type=Path, metavar="FILE", help="start with this policy")
    parser.add_argument("--memory-mb", type=float, default=512, help="for a run's attention")
    parser.add_argument("--text", type=Path, metavar="FILE", help="read this instead of a sample")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8866, help="0 takes any free port")
    parser.add_argument("--base-url", default="/", metavar="PATH", help="behind a path proxy")
    parser.add_argument("--token", help="the page's password (default: a random one)")
    parser.add_argument("--no-browser", action="store_true")


def _name_by(find: Callable[[str], Any]) -> Callable[[str], str]:
    def name(given: str) -> str:
        try:
            return str(find(given).name)
        except ValueError as error:
            raise ArgumentTypeError(error) from error

    return name


def _asking_options(parser: ArgumentParser) -> None:
    about = "the most that the model may write in a reply, with its thinking"
    parser.add_argument("--reply-tokens", type=int, help=about)
    about = """for the chat template, such as '{"enable_thinking": false}'"""
    parser.add_argument("--template-options", type=json.loads, metavar="JSON", help=about)


def _choose_options(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("paths", type=Path, nargs="+", metavar="PATH", help="texts, folders or files of rows")
    option("--budget-mb", type=float, nargs="+", required=True, metavar="MB")
    option(
        "--policies",
        type=str.lower,
        nargs="*",
        choices=KINDS,
        metavar="NAME",
        help=f"of {', '.join(KINDS)}; default: all but recompute",
    )
    option(
        "--policy-file",
        dest="policy_paths",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="saved policies, which run as they are beside --policies",
    )
    option("--formats", type=_name_by(format_named), nargs="*", metavar="NAME", help=_FORMATS)
    option("--bits", type=int, nargs="*", choices=(8, 4), help="plain formats, or the engine's")
    option("--kv-dtype", choices=DTYPES[1:], help="count bytes in this (default: the model's)")
    option("--engine", type=_name_by(engine_named), help=f"one of {', '.join(ENGINES)}")
    option("--by", choices=FIELDS["by"].options, help="what to rank by")
    about = "where a prompt is compressed; use context if many questions share one document"
    option("--cut", choices=CUTS, help=about)
    option("--no-race", dest="race", action="store_false", help="run all on every text")
    option("--fit", action="store_true", help="also fit a budget for each head, to some texts")
    option("--max-tokens", type=int, help="of each text (default: the model's trained length)")
    option("--new-tokens", type=int, help="scored (default: a text's last 128, a chat's replies)")
    _asking_options(parser)
    option("--csv", type=Path, metavar="FILE")
    option("--save-best", type=Path, metavar="FILE", help="write the winner as a policy file")


def _sweep_options(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("file", type=Path)
    option("--sinks", dest="counts", type=int, nargs="+", default=[0, 1, 4])
    option("--windows", type=int, nargs="+", default=[32, 64, 128, 256])
    option("--tolerance", type=float, default=0.05, help="0.05 is within 5%% of dense")
    option("--max-tokens", type=int, default=2048)
    option("--csv", type=Path, metavar="FILE")


def _longbench_options(parser: ArgumentParser) -> None:
    def share_or_pattern(given: str) -> float | Path:
        try:
            return float(given)
        except ValueError:
            return Path(given)

    def word_or_whole(given: str) -> str | int:
        return int(given) if given.isdecimal() else given

    option = parser.add_argument
    option("files", type=Path, nargs="+", metavar="FILE.jsonl")
    option("--policy", type=str.lower, choices=KINDS)
    option("--policy-file", dest="policy_path", type=Path, metavar="FILE", help="a saved policy")
    for name, knob in KNOBS.items():
        kind: Callable[[str], Any] = str if knob.choices else float if knob.real else int
        shown = name.upper()
        if knob.or_whole:
            kind = word_or_whole
        elif name == "calibration":
            kind, shown = Path, "FILE"
        elif name == "full_heads":
            kind, shown = share_or_pattern, "SHARE|PATTERN"
        option(f"--{name.replace('_', '-')}", dest=f"knob_{name}", type=kind, metavar=shown)
    option(
        "--sparsity",
        type=float,
        help=f"the share of a pattern's heads that are not full (default: {SPARSITY})",
    )
    option("--shifted", action="store_true", help="number each head's keys from 0")
    option("--format", "--bits", type=_name_by(format_named), metavar="NAME", help=_FORMATS)
    _asking_options(parser)
    option("--snapkv-config", type=Path, metavar="FILE")
    option("--prompts", type=Path, metavar="FILE", help="LongBench's dataset2prompt.json")
    option("--own-prompts", action="store_true", help="ours, which give other scores")
    option("--max-length", type=int, help="longer prompts lose their middle")
    option("--out", type=Path, default=Path("predictions"), metavar="FOLDER")

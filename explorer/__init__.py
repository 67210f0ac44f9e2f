"""Run a language model under a bounded key-value cache, and see what it attends to.

The names in `__all__` are the whole public interface. Each is imported when first used, so
`import explorer` loads neither torch nor the widgets.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
_HOMES = {
    "loading.load": ["load"],
    "core.checked_model": ["Model", "wrap"],
    "core.stream": ["Stream"],
    "core.retrieval": ["retrieval_heads"],
    "settings": ["knob"],
    "policies": [
        *("Policy", "Scorer", "Sink", "Window", "Dense", "Recompute", "H2O", "TOVA", "SnapKV"),
        *("PyramidKV", "AdaKV", "Knorm", "KeyDiff", "ExpectedAttention", "DuoAttention"),
        *("RKV", "TriAttention", "Quantized", "Pyramid", "Adaptive", "Shifted"),
        *("Pinned", "Knockout", "PerHead", "KVzip"),
    ],
    "policies.opening": ["open_policy"],
    "decoders": ["Greedy", "Sample", "Contrastive", "Lookahead"],
    "record.step": ["Step"],
    "record.trace": ["Trace", "open_trace"],
    "plots.views": ["plot"],
    "reader": ["read_text"],
    "bundle": ["sample_text"],
    "serving": ["serving_options"],
    "studies.budgets.study": ["head_budgets"],
    "studies.choosing.choice": ["choose"],
    "studies.compare": ["compare"],
    "studies.eviction": ["eviction_cost"],
    "studies.knockouts": ["knockout_map"],
    "studies.sweep": ["sweep"],
    "studies.recall": ["recall"],
    "studies.profile": ["sink_profile"],
    "app.serve.export": ["export_html"],
    "app.widget": ["Explorer"],
    "compat.auto": ["AutoModel", "AutoModelForCausalLM", "AutoTokenizer"],
}
_MODULE_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__

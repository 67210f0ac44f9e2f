# The public names, for editors and type checkers. A test holds this equal to __init__.py.

from explorer.app.serve.export import export_html as export_html
from explorer.app.widget import Explorer as Explorer
from explorer.bundle import sample_text as sample_text
from explorer.compat.auto import AutoModel as AutoModel
from explorer.compat.auto import AutoModelForCausalLM as AutoModelForCausalLM
from explorer.compat.auto import AutoTokenizer as AutoTokenizer
from explorer.core.decoders import Contrastive as Contrastive
from explorer.core.decoders import Greedy as Greedy
from explorer.core.decoders import Lookahead as Lookahead
from explorer.core.decoders import Sample as Sample
from explorer.core.policies import H2O as H2O
from explorer.core.policies import TOVA as TOVA
from explorer.core.policies import AdaKV as AdaKV
from explorer.core.policies import Adaptive as Adaptive
from explorer.core.policies import Dense as Dense
from explorer.core.policies import DuoAttention as DuoAttention
from explorer.core.policies import ExpectedAttention as ExpectedAttention
from explorer.core.policies import KeyDiff as KeyDiff
from explorer.core.policies import Knorm as Knorm
from explorer.core.policies import Policy as Policy
from explorer.core.policies import Pyramid as Pyramid
from explorer.core.policies import PyramidKV as PyramidKV
from explorer.core.policies import Quantized as Quantized
from explorer.core.policies import Recompute as Recompute
from explorer.core.policies import Scorer as Scorer
from explorer.core.policies import Sink as Sink
from explorer.core.policies import SnapKV as SnapKV
from explorer.core.policies import Window as Window
from explorer.core.runtime.load import load as load
from explorer.core.runtime.model import Model as Model
from explorer.core.runtime.model import wrap as wrap
from explorer.core.runtime.retrieval import retrieval_heads as retrieval_heads
from explorer.core.runtime.stream import Stream as Stream
from explorer.core.settings import knob as knob
from explorer.plots.views import plot as plot
from explorer.reader import read_text as read_text
from explorer.record.step import Step as Step
from explorer.record.trace import Trace as Trace
from explorer.record.trace import open_trace as open_trace
from explorer.studies.compare import compare as compare
from explorer.studies.eviction import eviction_cost as eviction_cost
from explorer.studies.profile import sink_profile as sink_profile
from explorer.studies.recall import recall as recall
from explorer.studies.sweep import sweep as sweep

__version__: str

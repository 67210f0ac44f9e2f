"""What the user has open and at hand. None of it changes what a run computes."""

from dataclasses import replace

from explorer.app.state.head_step import Head
from explorer.app.state.setup import MODELS, Document
from explorer.bundle import SAMPLES
from explorer.record.info import RunInfo
from explorer.words import numbered

TABS = LIVE, ALL_HEADS, SINK_TOKENS, STUDIES_TAB = "Live", "All heads", "Sink tokens", "Studies"
ORDERS = ("layer", "sink mass", "how far back they look", "copying score")
THUMBNAILS = 288  # on a page of the gallery


class PageState:
    def __init__(self) -> None:
        self.tab = LIVE
        self.models = list(MODELS)  # beside the one that was given
        self.documents = {title: Document.sample(name) for name, title in SAMPLES.items()}
        self.naming_model = self.pasting = self.more = False  # controls that are folded away
        self.unsent = ""  # a chat's message that failed, which goes back into its box
        self.order, self.gallery_page = ORDERS[0], 0
        self.head: Head | None = None
        self._shape: tuple[int, int] | None = None  # of the model in which it was chosen

    def head_in(self, info: RunInfo) -> Head:
        """The chosen head; in a model of another shape, one that shows the sinks well."""
        head, same = self.head, self._shape in (None, (info.layers, info.heads))
        if head and same and head.layer < info.layers and head.head < info.heads:
            return head
        return Head(info.showcase_layer, 0)

    def pick(self, head: Head, info: RunInfo) -> None:
        self.head, self._shape = head, (info.layers, info.heads)

    def file(self, document: Document) -> Document:
        """List a text, under a name that no other has."""
        names = numbered(document.name)
        name = next(x for x in names if self.documents.get(x, document).text == document.text)
        self.documents[name] = filed = replace(document, name=name)
        return filed
